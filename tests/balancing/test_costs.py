"""What loaders take an example or a streamed record to cost, and when they balance by it."""

import json
import pickle
import random
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import chain

import datasets
import numpy as np
import pyarrow as pa
import pytest

from relit import RelitError
from relit.datamodules import CausalLMDataModule, Seq2SeqDataModule, TaskDataModule
from relit.datamodules.pipeline.costs import example_costs, row_sizes
from relit.datamodules.streaming import shard_formats
from relit.lit_modules import CausalLMModule
from tests.support import tiny_causal as tiny
from tests.support import tiny_seq2seq
from tests.support.streams import following, on_ranks, stream, write, write_mds
from tests.support.toy_module import Toy

RANKS = 4


@dataclass(eq=False, repr=False, kw_only=True)
class Texts(TaskDataModule):
    """It has no tokens, as a task that tokenises in its collator has none."""

    record_fields = ("id", "text")

    def count_targets(self, batch):
        return {"loss": len(batch["text"])}


def records(count=160):
    rng = random.Random(0)
    return [{"id": 100 + number, "text": "x" * rng.randint(1, 300)} for number in range(count)]


def epoch(data, module, accumulate=1):
    """Each rank's micro-batches."""
    loader = following(data.train_dataloader(), accumulate=accumulate, module=module)
    return on_ranks(RANKS, lambda: list(loader))


def steps(by_rank, field="index", accumulate=1):
    found = [[[] if b["filler"] else list(b[field]) for b in batches] for batches in by_rank]
    return [
        sorted(chain(*(batch for batches in found for batch in batches[at : at + accumulate])))
        for at in range(0, len(found[0]), accumulate)
    ]


def busy(by_rank, work=lambda batch: len("".join(batch["text"]))):
    loads = np.array([list(map(work, batches)) for batches in by_rank])
    return loads.mean(axis=0).sum() / loads.max(axis=0).sum()


def test_a_rows_size_counts_bytes_and_values_at_any_depth():
    rows = [
        {"text": "né", "ids": [1, 2, 3], "chat": [{"say": "ab", "n": 1}, {"say": "c", "n": 2}]},
        {"text": None, "ids": None, "chat": None},
        {"text": "", "ids": [], "chat": []},
        {"text": "a", "ids": [7], "chat": [{"say": None, "n": 3}]},
    ]
    table = pa.Table.from_pylist(rows)
    assert row_sizes(table).tolist() == [3 + 3 + 5, 0, 0, 1 + 1 + 1]
    pieces = pa.concat_tables([table.slice(3), table.slice(0, 0), table.slice(0, 2)])
    assert row_sizes(pieces).tolist() == [3, 11, 0]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"a": [[1], [1, 2]], "b": [[0.5], []], "text": ["", "xyz"], "c": [[True], []]}, [0, 3]),
        ({"a": [[1], [1, 2]], "b": [[1, 2, 3], [1]], "c": [[True], []], "t": ["", "x"]}, [4, 3]),
        ({"label": [[0, 1], [1, 0]], "words": [["a", "bc"], ["d"]]}, [3, 1]),
        ({"image": [b"a", b"bc"], "origin": ["a", "bc"], "record_id": ["a", "bc"]}, []),
    ],
)
def test_an_example_costs_its_numbers_or_else_its_text(columns, expected):
    costs = example_costs(datasets.Dataset.from_dict(columns))
    assert ([] if costs is None else costs.tolist()) == expected


def test_a_users_task_is_balanced_within_each_step_also_when_it_is_split():
    data = Texts(records(200), val_fraction=0.2, batch_size=4)
    ours, plain = epoch(data, tiny.module()), epoch(data, None)
    assert steps(ours) == steps(plain)
    assert busy(plain) < 0.85 < 0.98 < busy(ours)


def test_a_module_that_may_take_its_own_means_is_dealt_to_in_turn():
    class OwnStep(CausalLMModule):
        def training_step(self, batch, batch_idx):
            return self(batch).loss(0.0)

    class OwnTerms(CausalLMModule):
        def loss_terms(self, batch):
            return super().loss_terms(batch)

    def dealt(module):
        return [[batch["index"] for batch in batches] for batches in epoch(data, module)]

    data = Texts(records(), batch_size=4)
    assert dealt(Toy()) == dealt(OwnStep(tiny.GPT2)) == dealt(None) != dealt(OwnTerms(tiny.GPT2))


def test_evaluation_sorts_a_split_of_records_that_are_not_encoded(tmp_path):
    class Sorted(Texts):
        record_fields, sort_column = ("text", "words"), "words"

    data = Sorted([one | {"words": list(one["text"])} for one in records(40)], val_fraction=0.25)
    data.trainer = tiny.trainer(tmp_path)
    data.trainer.strategy.connect(tiny.module())
    lengths = [len(text) for batch in data.val_dataloader() for text in batch["text"]]
    assert len(lengths) == 10 and lengths == sorted(lengths, reverse=True)


def stored(kind, folder, rows):
    shards = [rows[start : start + 40] for start in range(0, len(rows), 40)]
    if kind == "list":
        return rows
    if kind == "Dataset":
        return datasets.Dataset.from_list(rows[::-1]).select(range(len(rows))[::-1])
    if kind == "mds":
        return write_mds(folder, shards, {"id": "int", "text": "str"})
    for number, shard in enumerate(shards):
        path = write(folder / f"{number}.{kind}", shard)
        if kind == "json":
            path.write_text(json.dumps(shard))
    return folder


@pytest.mark.parametrize("kind", ["jsonl.gz", "json", "parquet", "mds", "list", "Dataset"])
def test_a_stream_is_balanced_by_its_records_sizes(kind, tmp_path):
    data = stream(stored(kind, tmp_path / "data", records()), tmp_path, Texts)
    ours, plain = epoch(data, tiny.module()), epoch(data, None)
    assert steps(ours, "id") == steps(plain, "id")
    assert busy(plain) < 0.85 < 0.98 < busy(ours)
    pickle.dumps(data.train_dataloader()._new_batcher())  # As for spawned workers.


def test_files_that_are_one_record_each_go_by_their_sizes(tmp_path):
    for number, text in enumerate(tiny.texts(64, longest=100)):
        (tmp_path / f"{number}.txt").write_text(text)
    options = {"format": "documents", "tokenizer": tiny.tokenizer()}
    data = stream(tmp_path / "*.txt", tmp_path, CausalLMDataModule, **options)
    ours, plain = (
        busy(epoch(data, module), lambda batch: sum(batch["lengths"]))
        for module in (tiny.module(), None)
    )
    assert plain < 0.85 < 0.96 < ours


def test_moving_a_stream_with_bad_records_moves_no_example(tmp_path):
    def dealt(folder):
        folder.mkdir()
        files = {side: folder / side for side in ("source", "target")}
        lines = [one["text"].encode() for one in records(64)]
        files["source"].write_bytes(b"\n".join(lines))
        lines[5::7] = [b"\xff"] * len(lines[5::7])  # The cause of this fault names the file.
        files["target"].write_bytes(b"\n".join(lines))
        options = {"tokenizer": tiny_seq2seq.tokenizer("bart"), "bad_records": "skip"}
        data = stream(files, tmp_path, Seq2SeqDataModule, **options)
        return [[batch["index"] for batch in batches] for batches in epoch(data, tiny.module())]

    assert dealt(tmp_path / "here") == dealt(tmp_path / ("far" * 60))


def test_a_rank_parses_only_its_own_records_and_unpacks_no_shard_twice(tmp_path, monkeypatch):
    # The cache has room for no shard but those in use, and most windows end inside a step.
    source = stored("jsonl", tmp_path / "data", records(200))
    data = stream(source, tmp_path, Texts, batch_size=2, shuffle_window=1, shard_cache_gb=1e-9)
    loader = following(data.train_dataloader(), accumulate=3, module=tiny.module())
    parsed, unpacked = [], Counter()
    parse, unpack = shard_formats.json_record, shard_formats.Lines.batches
    monkeypatch.setattr("relit.datamodules.streaming.reading.in_background", lambda work: None)
    monkeypatch.setattr(shard_formats, "json_record", lambda *a: parsed.append(a) or parse(*a))
    monkeypatch.setattr(
        shard_formats.Lines, "batches", lambda own, p: unpacked.update(p) or unpack(own, p)
    )
    ours = on_ranks(RANKS, lambda: unpacked.clear() or list(loader))
    assert len(parsed) == 200 and set(unpacked.values()) == {1}
    assert steps(ours, "id", 3) == steps(epoch(data, None, 3), "id", 3)


def test_a_mixture_is_balanced_and_resumes_anywhere_with_the_same_micro_batches(tmp_path):
    rows = records(330)
    rows[5:300:7] = [{"id": 1}] * len(rows[5:300:7])  # These are bad, and keep their places.
    stored("jsonl", tmp_path / "data/large", rows[:320])
    stored("parquet", tmp_path / "data/tiny", rows[327:])
    options = {"mixture": {"large": 3, "tiny": 1}, "epoch_size": 400, "bad_records": "skip"}
    data = stream(tmp_path / "data", tmp_path, Texts, shuffle_window=3, **options)
    module = tiny.module()
    ours, plain = epoch(data, module), epoch(data, None)
    assert steps(ours, "id") == steps(plain, "id")
    assert busy(plain) < 0.85 < 0.93 < busy(ours)
    for step in range(0, 25, 3):
        loader = following(data.train_dataloader(), step=step, module=module)
        firsts = on_ranks(RANKS, lambda loader=loader: next(iter(loader))["index"])
        assert firsts == [batches[step]["index"] for batches in ours]


@pytest.mark.parametrize("streaming", [False, True], ids=["loaded", "streamed"])
def test_errors_name_the_examples_of_a_balanced_step(streaming, tmp_path):
    class Picky(Texts):
        def transform_example(self, example, rng, split):
            if example["id"] == refused:
                raise RelitError("it is refused")
            return example

    path, module, refused = write(tmp_path / "rows.jsonl", records(70)), tiny.module(), None
    data = Picky(path, batch_size=2, streaming=streaming, shard_cache_dir=tmp_path / "shards")
    loader = following(data.train_dataloader(), accumulate=3, module=module)
    # A diverged step is named by its rows, and the last one here is short.
    for step, ids in enumerate(steps(epoch(data, module, 3), "id", 3)):
        named, *_ = on_ranks(RANKS, partial(loader._name_examples, 0, 3 * step, 3 * step + 3))
        assert sorted(100 + int(name.split()[0]) for name in named) == ids
    refused = 141
    with pytest.raises(RelitError, match=r"rows\.jsonl, line 42: it is refused"):
        epoch(data, module, 3)
