"""A stream gives what loading gives, faults included; and the cache of its shards."""

import gzip
import json
import os
import pickle
import signal
import time

import numpy as np
import pytest
import torch
from PIL import Image

from relit import RelitError
from relit.datamodules import (
    CausalLMDataModule,
    ImageDataModule,
    QADataModule,
    ScreenshotDataModule,
    Seq2SeqDataModule,
)
from relit.datamodules.pipeline.order import Step, StepLayout
from relit.datamodules.streaming import shard_formats
from relit.lit_modules import PixelClassifierModule
from tests.support import tiny_causal, tiny_pixels, tiny_qa, tiny_seq2seq
from tests.support.processes import Job
from tests.support.streams import following, ids, stream, write, write_ids, write_mds

TEXT_FILES = {
    "bom.jsonl": '\ufeff{"Text": "red"}\r\n\r\n{"Text": "blue \u2028 river"}'.encode(),
    "lines.JSON.gz": gzip.compress(b'{"text": "red"}\n{"text": ""}\n{"text": "salt"}\n'),
    "array.jsonl": b'[\n{"text": "red"},\n{"text": "iron"}\n]',
    "blank.txt": b"red\n\n  \r\nblue stone\n",
    "titled.csv": b'My data\n\nid;text\n1;"red\nblue"\n2;rain\n',
    "broken.jsonl": b'{"text": "red"}\n\n{"text": \n',
    "misnamed.jsonl": b'{"text": "red"}\n{"body": "blue"}\n',
    "surrogate.jsonl": b'{"text": "red"}\n{"text": "\\ud83d"}\n',
    "latin.txt": b"red\ncaf\xe9\n",
    "cut.txt.gz": gzip.compress(b"red\n" * 99)[:-9],
    "ragged.csv": b"id,text\n1,red\n2\n",
    "empty.jsonl": b"\n",
    "other.docx": b"red",
}


def comparable(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    members = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return (
        value if members is None else {k: comparable(v) for k, v in members.items() if k != "index"}
    )


def outcome(task, source, folder, **options):
    """The test set as one batch, or the error."""
    try:
        data = stream(None, folder, task, test=source, batch_size=1000, **options)
        (batch,) = data.test_dataloader()
    except RelitError as error:
        return str(error)
    return comparable(batch)


def same_as_loaded(task, source, folder, **options):
    streamed = outcome(task, source, folder, **options)
    assert streamed == outcome(task, source, folder, streaming=False, **options)
    return streamed


@pytest.mark.parametrize("name", TEXT_FILES)
def test_a_file_gives_the_batch_or_the_error_that_loading_gives(name, tmp_path):
    (tmp_path / name).write_bytes(TEXT_FILES[name])
    words = tiny_causal.tokenizer()
    result = same_as_loaded(CausalLMDataModule, tmp_path / name, tmp_path, tokenizer=words)
    is_sound = list(TEXT_FILES).index(name) < 5
    assert len(result["lengths"]) == 2 if is_sound else name in result


def test_squad_files_and_lists_stream_into_the_same_windows(tmp_path):
    records = tiny_qa.questions(9, longest=40)
    paragraphs = [
        {
            "context": r["context"],
            "qas": [r | {"answers": [{k: v[0] for k, v in r["answers"].items()}]}],
        }
        for r in records
    ]
    (tmp_path / "squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    options = tiny_qa.WINDOWS | {"tokenizer": tiny_qa.tokenizer()}
    sources = tmp_path / "squad.json", write(tmp_path / "flat.parquet", records), records
    first, *others = (same_as_loaded(QADataModule, one, tmp_path, **options) for one in sources)
    assert len(first["id"]) > 9 and others == [first, first]
    twice = [write(tmp_path / f"{name}.jsonl", records) for name in "ab"]
    assert "b.jsonl, line 1: duplicate id" in same_as_loaded(
        QADataModule, twice, tmp_path, **options
    )


def test_files_that_a_task_reads_itself_stream_too(tmp_path):
    for name, text in (
        ("en", "red blue\nriver\n"),
        ("de", "blue red\nstone\n"),
        ("short", "red\n"),
    ):
        (tmp_path / name).write_text(text)
    options = {"tokenizer": tiny_seq2seq.tokenizer("t5")}
    pair = {"source": tmp_path / "en", "target": tmp_path / "de"}
    batch = same_as_loaded(Seq2SeqDataModule, pair, tmp_path, **options)
    assert batch["references"] == [["blue red"], ["stone"]]
    uneven = pair | {"target": tmp_path / "short"}
    assert "line for line" in same_as_loaded(Seq2SeqDataModule, uneven, tmp_path, **options)

    (files := tmp_path / "files").mkdir()
    tree = [{"type": "Module", "children": [1]}, {"type": "NameLoad", "value": "red"}]
    write(files / "trees.jsonl", [tree, tree])
    for name, code in (("a", "red = 1"), ("b", "not python ("), ("c", "blue(2)")):
        (files / f"{name}.py").write_text(code)
    for kind in ("python", "py150"):
        options = {"format": kind, "tokenizer": tiny_causal.tokenizer()}
        assert len(same_as_loaded(CausalLMDataModule, files, tmp_path, **options)["lengths"]) == 2
    with pytest.raises(RelitError, match="a stream needs a ready tokenizer"):
        stream(files, tmp_path, CausalLMDataModule, format="python").setup("fit")

    (photos := tmp_path / "photos").mkdir()
    for shade in (0, 200):
        Image.new("RGB", (9, 9), (shade, 0, 0)).save(photos / f"{shade}.png")
    assert isinstance(same_as_loaded(ImageDataModule, photos, tmp_path), dict)


@pytest.mark.parametrize("task", [CausalLMDataModule, ScreenshotDataModule])
def test_tokens_are_read_as_their_column_or_token_dtype_says(task, tmp_path):
    tokens, words = [5, 2, 9], tiny_causal.tokenizer()
    words.add_special_tokens({"mask_token": "<mask>"})

    def result(name, encoding, value, **options):
        folder = write_mds(tmp_path / name, [[{"tokens": value}]], {"tokens": encoding})
        return outcome(task, folder, tmp_path, tokenizer=words, **options)

    expected = outcome(task, [{"tokens": tokens}], tmp_path, tokenizer=words, streaming=False)
    assert isinstance(expected, dict)
    assert result("array", "ndarray:int32", tokens, token_dtype="uint16") == expected
    for dtype in ("uint16", "int32"):
        raw = np.array(tokens, dtype).tobytes()
        assert result(dtype, "bytes", raw, token_dtype=dtype) == expected
    assert "row 1: 'tokens' is raw bytes; set data.token_dtype" in result("unstated", "bytes", raw)
    misread = result(
        "misread", "bytes", np.array(tokens * 2, "uint16").tobytes(), token_dtype="int32"
    )
    assert "row 1: " in misread and f"{5 + 2 * 2**16}" in misread and "outside" in misread


def test_a_classifier_streams_once_it_is_told_its_classes(tmp_path):
    records = tiny_pixels.labelled(6, labels=(3, 7))

    def attached(**options):
        data = stream(records, tmp_path, ScreenshotDataModule, val=records, **options)
        return tiny_pixels.attached(PixelClassifierModule(tiny_pixels.MAE), data)

    with pytest.raises(RelitError, match="set `classes` or `regression`"):
        attached()
    streamed, loaded = attached(classes=[3, 7]), attached(streaming=False)
    assert streamed._settings()["labels"] == loaded._settings()["labels"]
    assert ids(streamed.val_dataloader(), "labels") == ids(loaded.val_dataloader(), "labels")


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_shard_that_changes_or_goes_during_the_run_is_named(suffix, tmp_path):
    folder = write_ids(tmp_path / "data", [3, 3], [suffix])
    loader = stream(folder, tmp_path, num_workers=1).train_dataloader()
    shard = write(folder / f"part-001{suffix}", [{"id": n} for n in (7, 8, 9)])
    with pytest.raises(RelitError) as raised:
        list(loader)
    assert str(raised.value).startswith(f"{shard}: is corrupt, or has changed")
    assert "\n" not in str(raised.value)
    shard.unlink()
    with pytest.raises(RelitError, match=f"{shard}: no such file"):
        list(loader)


def test_a_checkpoint_names_changed_shards_but_lets_the_data_move(tmp_path):
    def loader(folder):
        return stream(folder, tmp_path).train_dataloader()

    saved = loader(write_ids(tmp_path / "old", [3, 3, 3])).state_dict()
    folder = (tmp_path / "old").rename(tmp_path / "new")
    loader(folder).load_state_dict(saved)
    assert loader(folder).state_dict()["manifest"] == saved["manifest"]
    write(folder / "part-000.jsonl", [{"id": n} for n in (2, 1, 0)])
    (folder / "part-002.jsonl").unlink()
    write(folder / "zz.jsonl", [{"id": 9}])
    causes = "new/part-000.jsonl has changed; .*old/part-002.jsonl is missing; .*zz.jsonl is new"
    with pytest.raises(RelitError, match=causes):
        loader(folder).load_state_dict(saved)


def test_rows_are_counted_once_and_sources_are_left_untouched(tmp_path, monkeypatch):
    folder = write_ids(tmp_path / "data", [3, 4], [".jsonl.gz", ".parquet"])
    before = {path: path.stat().st_ctime_ns for path in (folder, *folder.iterdir())}
    assert len(ids(stream(folder, tmp_path).train_dataloader())) == 7
    assert before == {path: path.stat().st_ctime_ns for path in (folder, *folder.iterdir())}
    monkeypatch.delattr(shard_formats, "filled_lines")
    monkeypatch.delattr(shard_formats, "read_footer")
    assert len(stream(folder, tmp_path, batch_size=1).train_dataloader()) == 7


def test_notes_from_workers_are_announced_and_totalled(tmp_path, caplog):
    path = write(tmp_path / "a.jsonl", [{"id": n - 2, "copies": n % 2} for n in range(12)])
    data = stream(path, tmp_path, val=path, num_workers=2)
    for loader in (data.train_dataloader(), data.val_dataloader()):
        assert len(ids(loader) + ids(loader)) == 10
    assert caplog.text.count("first seen in the train stream: barren records") == 1
    data.teardown("fit")
    assert f"the train data in {path}: barren records: 10 since this start" in caplog.text
    assert f"the val data in {path}: blank records were skipped: 2\n" in caplog.text


def test_a_stream_can_be_sent_to_spawned_workers(tmp_path):
    data = stream(write_ids(tmp_path / "data", [9, 9]), tmp_path, val_fraction=0.3)
    loader = data.train_dataloader()
    sent = pickle.loads(pickle.dumps(loader._new_batcher()))
    assert sent[Step(0, range(4), StepLayout(4))][0] == [next(iter(loader))]


def test_a_damaged_cache_entry_is_made_again(tmp_path):
    loader = stream(write_ids(tmp_path / "data", [40, 40]), tmp_path).train_dataloader()
    whole = ids(loader)
    for entry, kept in zip((tmp_path / "shards").glob("*.arrow"), (0, 300), strict=True):
        os.truncate(entry, kept)
    assert ids(loader) == whole


def _epoch(folder, hang):
    def stuck(*_):
        (folder / "stuck").touch()
        time.sleep(600)

    loader = stream(
        folder / "data", folder, shuffle_window=2, shard_cache_gb=3e-6
    ).train_dataloader()
    if hang:
        shard_formats.Lines.batches = stuck
    return ids(following(loader))


@pytest.mark.slow
def test_a_killed_run_blocks_nobody_and_runs_share_a_cache(tmp_path):
    write_ids(tmp_path / "data", [25] * 12)
    killed = Job(_epoch, tmp_path, True)
    while killed.processes[0].is_alive() and not (tmp_path / "stuck").exists():
        time.sleep(0.05)
    os.kill(killed.processes[0].pid, signal.SIGKILL)
    killed.wait()
    assert list((tmp_path / "shards").glob("*.partial"))

    jobs = [Job(_epoch, tmp_path, False) for _ in range(2)]
    # As in a notebook: the DataModule twice, with the first one's iterator still open.
    abandoned = iter(stream(tmp_path / "data", tmp_path, shuffle_window=2).train_dataloader())
    first = next(abandoned)["id"]
    here = _epoch(tmp_path, False)
    assert [job.wait()[0].value for job in jobs] == [here, here]
    assert sorted(here) == list(range(300)) and here[:4] == first
