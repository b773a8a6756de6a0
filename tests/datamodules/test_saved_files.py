"""Files as people save them, through each DataModule, loaded and streamed; and the limits."""

import csv
import io
import json
import struct
import zlib
from argparse import ArgumentError
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from relit import RelitError
from relit.datamodules import CausalLMDataModule, QADataModule, Seq2SeqDataModule
from relit.datamodules.pixels.label_sets import choose_labels
from relit.datamodules.pixels.stored_images import stored_image
from relit.datamodules.sources import limits
from relit.datamodules.sources.mds_cells import decoder
from relit.lit_modules.core.samples import log_samples
from relit.runtime.atomic import write_json
from relit.tasks.photos import open_image
from relit.workflow.options.parser import Parser
from tests.support import tiny_causal, tiny_qa, tiny_seq2seq
from tests.support.streams import stream

TEXTS = ["NA", "null", "007", "1,50", "red\tblue", "red\u2028blue"]
TOKENIZERS = {
    QADataModule: tiny_qa.tokenizer,
    Seq2SeqDataModule: lambda: tiny_seq2seq.tokenizer("t5"),
    CausalLMDataModule: tiny_causal.tokenizer,
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[False, True], ids=["loaded", "streamed"])
def batch_of(request, tmp_path):
    def read(task, source, **options):
        options |= {"tokenizer": TOKENIZERS[task](), "streaming": request.param, "batch_size": 99}
        (batch,) = stream(None, tmp_path, task, test=source, **options).test_dataloader()
        return batch

    return read


def saved(name, text):
    Path(name).write_bytes(text.encode())
    return name


def spreadsheet(*rows):
    out = io.StringIO()
    csv.writer(out, delimiter=";").writerows([["My data"], [], *rows, [""] * len(rows[0])])
    return saved("a.csv", "\ufeff" + out.getvalue())


def test_questions_keep_their_ids_and_offsets(batch_of):
    context = "\ufeffred \ufeff blue\u2028river stone"
    header = [" ID", "Question", "Context", "Answer", "Answer Start"]
    table = spreadsheet(header, ["007", "NA", context, "river", "12.0"])
    answers = {"text": ["river"], "answer_start": [12]}
    record = {"id": 7, "question": "NA", "context": context, "answers": answers}
    lines = saved("a.jsonl", "\ufeff" + json.dumps(record, ensure_ascii=False) + "\r\n")
    batch = batch_of(QADataModule, [table, lines], **tiny_qa.WINDOWS)
    assert batch["id"] == ["007", "7"] and batch["context"] == [context] * 2
    spans = zip(batch["offsets"], batch["start_positions"], batch["end_positions"], strict=True)
    assert [(at[start, 0], at[end, 1]) for at, start, end in spans] == [(12, 17)] * 2


@pytest.mark.parametrize(
    ("context", "cause"), [("a\r\n" * 9 + "red", "CRLF"), ("e\u0301 " * 9 + "red", "NFC")]
)
def test_offsets_that_saving_has_moved_are_explained(batch_of, context, cause):
    table = spreadsheet(
        ["id", "question", "context", "answer", "answer_start"], [1, "q", context, "red", 18]
    )
    with pytest.raises(RelitError, match=f"a.csv, line 4: answer_start 18 .*{cause}"):
        batch_of(QADataModule, table, **tiny_qa.WINDOWS)


def test_pairs_stay_text_and_in_line(batch_of):
    parallel = {
        "source": saved("a.en", "\ufeff" + "\r\n".join(TEXTS) + "\r\n\r\n"),
        "target": saved("a.de", "\n".join(TEXTS[::-1])),
    }
    for source in (
        parallel,
        spreadsheet(["Source", "Target"], *zip(TEXTS, TEXTS[::-1], strict=True)),
    ):
        batch = batch_of(Seq2SeqDataModule, source)
        assert batch["source"] == TEXTS and batch["references"] == [[t] for t in TEXTS[::-1]]


def test_a_table_holds_tokens_or_text_in_each_row(batch_of):
    table = spreadsheet(
        ["n", "text", "tokens"], [1, "", "[5, 6]"], [2, "red blue", ""], [3, "", ""]
    )
    words = tiny_causal.tokenizer()("red blue")["input_ids"]
    batch = batch_of(CausalLMDataModule, table, add_eos=False)
    assert batch["lengths"] == [2, len(words)]
    assert batch["input_ids"][0, :2].tolist() == [5, 6] and batch["input_ids"][1].tolist() == words


def classes_of(labels, classes=None, regression=None):
    training = {"label": labels, "label_is_number": [False]}
    return choose_labels(None, training, classes, regression, None).classes


@pytest.mark.parametrize("labels", [["1,5", "2"], ["0.5", "1.5", "n/a"], ["#DIV/0!", "2.25"]])
def test_spoilt_scores_do_not_become_classes(labels):
    with pytest.raises(RelitError, match=r"look like scores, but '(1,5|n/a|#DIV/0!)' is not"):
        classes_of(labels)
    assert set(classes_of(labels, regression=False)) == set(labels)


@pytest.mark.parametrize(
    "labels", [["pos", "POS"], ["pos", "pos."], ["1", "1.0"], ["\xe9", "e\u0301"], ["p", "\uff50"]]
)
def test_one_class_in_two_spellings_is_refused_unless_both_are_listed(labels):
    with pytest.raises(RelitError, match="look like one class"):
        classes_of(labels)
    assert classes_of(labels, classes=labels) == labels


def test_labels_stay_text():
    labels = ["007", "7", ".", "1,50", "C", "C++", "NA", "null"]
    assert classes_of(labels) == labels


def test_a_line_separator_does_not_split_a_written_sample():
    trainer = SimpleNamespace(
        is_global_zero=True, sanity_checking=0, fast_dev_run=0, default_root_dir=".", loggers=[]
    )
    trainer.lightning_module = None
    log_samples(trainer, "test", [{"source": "a\u2028b\tc\r\nd", "target": "007"}])
    assert Path("test/samples.md").read_text().splitlines()[2:] == ["| a&#8232;b\tc<br>d | 007 |"]


def parsed_config(content):
    Path("a.yaml").write_bytes(content)
    parser = Parser(exit_on_error=False)
    parser.add_argument("--config", action="config")
    parser.add_argument("--prefix", type=str)
    return parser.parse_args(["--config", "a.yaml"]).prefix


@pytest.mark.parametrize("text", ["NA", "1,50", "é"])
def test_a_config_saved_on_windows(text):
    assert parsed_config(f"\ufeff# Title\r\n\r\nprefix: {text}\r\n".encode()) == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\nprefix: caf\xe9", r"a.yaml, line 2: byte 0xe9 .* UTF-8"),
        ("prefix: a".encode("utf-16"), r"a.yaml, line 1: byte 0xff .* UTF-8"),
        (b"data:\n\tprefix: a", "in a.yaml, line 2"),
        (b"", "a.yaml: holds no options"),
    ],
)
def test_an_unreadable_config_is_named(content, cause):
    with pytest.raises((RelitError, ArgumentError), match=cause):
        parsed_config(content)


LONG = "red " * 30
TOO_LARGE = {
    "a.txt": (f"red\n{LONG}", ", line 2: the line has more than 100 char"),
    "a.jsonl": (json.dumps({"text": LONG}), ", line 1: the line has more than 100 char"),
    "a.csv": ('text\n"' + "red blue\n" * 20, ", line 2: a quoted cell has more than 100 char"),
    "a.md": ("red\n" * 30, ": the document has more than 100 char"),
    "field.json": (json.dumps([{"text": LONG}]), ", item 1: the field 'text' has more than 100"),
    "whole.json": (json.dumps(["red"] * 99, indent=0), ": the document has more than 300 char"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_record_beyond_the_limit_is_named(batch_of, name, monkeypatch):
    monkeypatch.setattr(limits, "RECORD", 100)
    monkeypatch.setattr(limits, "JSON_DOCUMENT", 300)
    content, cause = TOO_LARGE[name]
    with pytest.raises(RelitError, match=name + cause):
        layout = "documents" if name == "a.md" else "records"
        batch_of(CausalLMDataModule, saved(name, content), format=layout)


def test_nesting(batch_of):
    def nested(name, depth):
        return saved(name, '[{"text": "red blue", "notes": ' + "[" * depth + "]" * depth + "}]")

    assert len(batch_of(CausalLMDataModule, nested("a.json", 800))["lengths"]) == 1
    with pytest.raises(RelitError, match=r"b\.json, line 1: .*nested too deeply"):
        batch_of(CausalLMDataModule, nested("b.json", 100_000))
    with pytest.raises(RelitError, match="line 4: 'tokens' must be a flat list"):
        batch_of(CausalLMDataModule, spreadsheet(["tokens"], ["[" * 100_000]))


def png_claiming(width, height):
    """Its header states the size, but it holds one pixel."""
    out = io.BytesIO()
    Image.new("1", (1, 1)).save(out, "PNG")
    data = out.getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_phones_200_megapixels_pass_and_more_are_refused_by_the_header():
    pillows = Image.MAX_IMAGE_PIXELS
    assert stored_image(png_claiming(16_320, 12_240))["image_hash"]
    for read in (stored_image, open_image, decoder("png")):
        with pytest.raises((RelitError, Image.DecompressionBombError), match="250,000,000 pixels"):
            read(png_claiming(16_000, 16_000))
    assert pillows == Image.MAX_IMAGE_PIXELS


def test_a_written_record_is_one_line_to_any_reader(tmp_path):
    records = [{"prediction": "é\u2028\u2029\x85\x0c\r\n007"}, {"prediction": "NA"}]
    write_json(tmp_path / "out.jsonl", records)
    lines = (tmp_path / "out.jsonl").read_text(encoding="utf-8").splitlines()
    assert [json.loads(line) for line in lines] == records and "é" in lines[0]
