"""What the hub's data sets hold: `ClassLabel` columns, null texts, and images beside metadata."""

import datasets
import pytest
import torch
from PIL import Image

from relit import RelitError
from relit.datamodules import (
    CausalLMDataModule,
    ChatDataModule,
    ImageDataModule,
    ScreenshotDataModule,
    Seq2SeqDataModule,
    TaskDataModule,
    TextClassifierDataModule,
)
from relit.lit_modules import PixelClassifierModule, TextClassifierModule
from relit.run import versions
from tests.support import (
    tiny_causal,
    tiny_chat,
    tiny_classifier,
    tiny_pixels,
    tiny_qa,
    tiny_seq2seq,
)
from tests.support.streams import ids, stream, write

pytestmark = pytest.mark.parametrize("streaming", [False, True], ids=["loaded", "streamed"])
NAMES = ["warm", "cold", "mild"]


def labelled(numbers, names=NAMES):
    kinds = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=names)}
    columns = {"text": ["red"] * len(numbers), "label": numbers}
    return datasets.Dataset.from_dict(columns, datasets.Features(kinds))


def classified(kind, train, folder, network=None, **options):
    if kind == "pixels":
        task, module = ScreenshotDataModule, PixelClassifierModule(tiny_pixels.MAE)
    else:
        network = network or tiny_classifier.network()
        task = TextClassifierDataModule
        module = TextClassifierModule(network, tokenizer=tiny_qa.tokenizer())
    data = stream(train, folder, task, **{"val": train} | options)
    loader = tiny_pixels.attached(module, data).val_dataloader()
    classes = data.data_info().task["label_set"]["classes"]
    return classes, ids(loader, "true_labels"), list(map(int, ids(loader, "labels")))


@pytest.mark.parametrize("kind", ["pixels", "text"])
def test_classes_keep_their_names_and_order_and_unlabelled_rows_are_counted(
    kind, streaming, tmp_path, caplog
):
    data_set = labelled([1, -1, 0, 1])
    data_set.to_parquet(tmp_path / "a.parquet")
    for source in (data_set, tmp_path / "a.parquet"):
        found = classified(kind, source, tmp_path, streaming=streaming)
        assert found == (NAMES, ["cold", "warm", "cold"], [1, 0, 1])
    assert "with -1, were skipped" + ("" if streaming else ": 1") in caplog.text
    other_order = labelled([0, 2], NAMES[::-1])
    found = classified(kind, data_set, tmp_path, val=other_order, streaming=streaming)
    assert found[1:] == (["mild", "warm"], [2, 0])
    found = classified(kind, data_set, tmp_path, classes=[0, 1], streaming=streaming)
    assert found == (["0", "1"], ["1", "0", "1"], [1, 0, 1])


def test_minus_one_is_a_class_in_any_other_column(streaming, tmp_path):
    records = [{"text": "red", "label": label} for label in (1, -1)]
    found = classified("text", records, tmp_path, classes=[-1, 1], streaming=streaming)
    assert found[2] == [1, 0]


def test_names_decide_over_indices_for_a_published_model(streaming, tmp_path):
    network = tiny_classifier.network(id2label=dict(enumerate(["COLD", "MILD", "WARM"])))
    network.config.architectures = ["BertForSequenceClassification"]
    found = classified("text", labelled([0, 1, 2]), tmp_path, network, streaming=streaming)
    assert found == (["COLD", "MILD", "WARM"], ["WARM", "COLD", "MILD"], [2, 0, 1])


def test_a_run_that_began_with_numbers_keeps_them(streaming, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checkpoints").mkdir()
    checkpoint = {"state_dict": {}, versions.DATA_KEY: {"label_set": {"classes": ["0", "1"]}}}
    torch.save(checkpoint, tmp_path / "checkpoints/resume-00000001.ckpt")
    options = {"classes": [0, 1]} if streaming else {}
    found = classified("pixels", labelled([1, 0]), tmp_path, streaming=streaming, **options)
    assert found[0] == ["0", "1"]


def test_no_conversation_is_answered_with_the_minus_one_of_a_class_label(streaming, tmp_path):
    labelled([1, -1, 0]).to_parquet(path := tmp_path / "a.parquet")
    options = {"columns": {"prompt": "text", "completion": "label"}, "streaming": streaming}
    data = stream(
        None, tmp_path, ChatDataModule, test=path, tokenizer=tiny_chat.tokenizer(), **options
    )
    assert ids(data.test_dataloader(), "index") == ([0, 2] if streaming else [0, 1])


class OwnTask(TaskDataModule):
    record_fields = ("text",)

    def count_targets(self, batch):
        return {"loss": len(batch["text"])}


def test_a_null_text_is_a_blank(streaming, tmp_path, caplog):
    for task, tokenizer, fields in (
        (CausalLMDataModule, tiny_causal.tokenizer(), ["text"]),
        (ScreenshotDataModule, "bytes", ["text"]),
        (Seq2SeqDataModule, tiny_seq2seq.tokenizer("t5"), ["source", "target"]),
        (ChatDataModule, tiny_chat.tokenizer(), ["prompt", "completion"]),
        (OwnTask, None, ["text"]),
    ):
        caplog.clear()
        path = write(tmp_path / "a.parquet", [dict.fromkeys(fields, t) for t in ("red one", None)])
        data = stream(None, tmp_path, task, test=path, tokenizer=tokenizer, streaming=streaming)
        assert ids(data.test_dataloader(), "index") == [0]
        assert "blank records were skipped" in caplog.text


def shades(source, folder, **options):
    (batch,) = stream(None, folder, ImageDataModule, test=source, **options).test_dataloader()
    inputs = batch["inputs"]
    return [int(patches.max()) for patches in inputs.split(inputs.patches)]


@pytest.fixture
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set/more").mkdir(parents=True)
    for name, shade in (("set/a.png", 10), ("set/more/b.png", 20), ("a.png", 30), ("c.png", 40)):
        Image.new("L", (9, 9), shade).save(name)
    return tmp_path / "set"


@pytest.mark.parametrize("column", ["image", "file_name"])
def test_an_image_is_looked_for_beside_its_record_first(streaming, column, pictures, tmp_path):
    write(pictures / "metadata.jsonl", [{column: n} for n in ("a.png", "more/b.png", "c.png")])
    assert shades("set/metadata.jsonl", tmp_path, streaming=streaming) == [10, 20, 40]
    (pictures / "labels.csv").write_text("name,label\na.png,1\n")
    assert shades("set", tmp_path, streaming=streaming) == [10, 20]


@pytest.mark.parametrize("name", ["train.parquet", "train.jsonl"])
def test_pictures_beside_files_of_images_are_refused(streaming, name, pictures, tmp_path):
    write(pictures / name, [{"image": str(tmp_path / "c.png")}])
    with pytest.raises(RelitError, match=f"mixes image files, such as set/a.png, .*set/{name}"):
        shades("set", tmp_path, streaming=streaming)
    assert shades("set/train.*", tmp_path, streaming=streaming) == [40]
