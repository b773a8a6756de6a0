"""A user's hooks: when their cached output is reused, the defaults, and their old names."""

import importlib
import sys
import warnings
from types import ModuleType

import pyarrow as pa
import pytest
import torch

from relit import RelitError
from relit.datamodules import BaseDataModule, QADataModule, TaskDataModule
from relit.datamodules.pipeline import parts
from relit.lit_modules import QAModule
from tests.support import tiny_qa
from tests.support.tiny_pixels import trainer

CELL = """
from relit.datamodules import TaskDataModule

OFFSETS, CALLS = {"n": 10}, []

def scaled(number):
    return number * 2

class Numbers(TaskDataModule):
    record_fields = ("n",)

    def __init__(self, train, step=0, **options):
        super().__init__(train, **options)
        self.kept_under_another_name = step

    def parse_record(self, record, labelled):
        return {"n": record["n"] + 1}

    def encode_records(self, records, split, notes):
        CALLS.append(split)
        for one in records:
            yield {"n": scaled(one["n"]) + OFFSETS["n"] + 100 + self.kept_under_another_name}

    def count_targets(self, batch):
        return {"loss": 1}
"""


def run_cell(monkeypatch, folder, source, **options):
    """As in a notebook, the code has no file."""
    cell = ModuleType("cell")
    monkeypatch.setitem(sys.modules, "cell", cell)
    exec(source, vars(cell))
    values = []
    for _ in range(2):
        (batch,) = cell.Numbers([{"n": 1}], cache_dir=folder, **options).train_dataloader()
        values.append(batch["n"].item())
    assert values[0] == values[1]
    return values[0], len(cell.CALLS)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('["n"] + 1}', '["n"] + 2}', 116),
        ("+ 100", "+ 200", 214),
        ("number * 2", "number * 3", 116),
        ('{"n": 10}', '{"n": 20}', 124),
        ("step=0", "step=5", 119),
    ],
)
def test_editing_a_hook_or_what_it_uses_invalidates_the_cache(
    monkeypatch, tmp_path, old, new, expected
):
    assert run_cell(monkeypatch, tmp_path, CELL) == (114, 1)
    assert run_cell(monkeypatch, tmp_path, f"# Every line moves down.\n{CELL}") == (114, 0)
    assert run_cell(monkeypatch, tmp_path, CELL.replace(old, new)) == (expected, 1)
    assert run_cell(monkeypatch, tmp_path, CELL, step=1) == (115, 1)


READER = """
from argparse import Namespace
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
import numpy as np
import own.numbers
from relit.datamodules import TaskDataModule

@dataclass
class Config:
    size: int
    def get(self):
        return self.size

class Table:
    def __getitem__(self, key):
        return 1 + key

class Mode(Enum):
    ONE, TWO = 1, 2

CONFIG, GET, MODE = Config(size=1), Config(1).get, Mode.ONE
ARGS, ARRAY = Namespace(n=1), np.array([1])
CALLS = []

class Numbers(TaskDataModule):
    record_fields = ("n",)

    @cached_property
    def lazy(self):
        return 1 * 1

    def encode_records(self, records, split, notes):
        from late import late
        CALLS.append(split)
        ones = [CONFIG.size, GET(), MODE.value, ARGS.n, int(ARRAY[0]), Table()[0], self.lazy]
        return [{"n": sum(ones) + own.numbers.early() + late() + self.seed}]

    def count_targets(self, batch):
        return {"loss": 1}
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("size=1", "size=2"),
        ("Config(1)", "Config(2)"),
        ("Mode.ONE", "Mode.TWO"),
        ("n=1", "n=2"),
        ("[1]", "[2]"),
        ("1 + key", "2 + key"),
        ("1 * 1", "1 * 2"),
        ("early(): return 1", "early(): return 2"),
        ("late(): return 1", "late(): return 2"),
    ],
)
def test_the_key_follows_objects_and_modules(monkeypatch, tmp_path, old, new):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "own").mkdir()

    def run(edit=str, **options):
        (tmp_path / "own/numbers.py").write_text(edit("def early(): return 1"))
        (tmp_path / "late.py").write_text(edit("def late(): return 1"))
        importlib.invalidate_caches()
        try:
            return run_cell(monkeypatch, tmp_path / "cache", edit(READER), **options)
        finally:
            for name in ("own", "own.numbers", "late"):
                sys.modules.pop(name, None)

    assert [run(), run()] == [(9, 1), (9, 0)]
    assert run(lambda source: source.replace(old, new)) == (10, 1)
    assert run(seed=5) == (14, 1)


def test_examples_follow_what_the_training_data_decided():
    class Indexing(TaskDataModule):
        record_fields = ("label",)

        def configure_task(self, records):
            # The key cannot look into a library's object.
            self.labels = pa.array(sorted(records("train")["label"]))

        def encode_records(self, records, split, notes):
            return [{"n": self.labels.to_pylist().index(one["label"])} for one in records]

        def count_targets(self, batch):
            return {"loss": 1}

    for labels, expected in (("ab", 1), ("bc", 0)):
        (batch,) = Indexing([{"label": one} for one in labels], [{"label": "b"}]).val_dataloader()
        assert batch["n"].item() == expected


class AsGiven(TaskDataModule):
    record_fields = ("x",)

    def count_targets(self, batch):
        return {"loss": len(batch["x"])}


@pytest.mark.parametrize("streaming", [False, True])
def test_types_are_inferred_over_all_parts(monkeypatch, streaming):
    monkeypatch.setattr(parts, "BLOCK_RECORDS", 1)
    records = [{"x": []}, {"x": [1, 2]}, {"x": [0.5]}]
    (batch,) = AsGiven(test=records, streaming=streaming).test_dataloader()
    assert batch["x"].tolist() == [[0, 0], [1, 2], [0.5, 0]]
    with pytest.raises(RelitError, match="cannot be stored under one type"):
        list(AsGiven(test=[{"x": 1}, {"x": "one"}], streaming=streaming).test_dataloader())


def test_a_subclass_of_a_task_keeps_its_underscore_hooks(tmp_path):
    called = set()

    def noting(name, parent):
        def hook(self, *arguments):
            called.add(name)
            return getattr(super(parent(), self), name)(*arguments)

        return hook

    of_data = ("_parse", "_encode", "_transform", "_collate", "_count", "_settings", "_shown")
    of_module = ("_loss_terms", "_evaluate", "_summarize")
    with pytest.warns(DeprecationWarning, match="is deprecated; rename it to") as warned:
        data = type("Data", (QADataModule,), {n: noting(n, lambda: data) for n in of_data})
        module = type("Module", (QAModule,), {n: noting(n, lambda: module) for n in of_module})
    assert len(warned) == 10 and "Data._parse " in str(warned[0].message)
    folder, records = tiny_qa.save_model(tmp_path / "bert"), tiny_qa.questions(4)
    weights = []
    for module_kind, data_kind in ((QAModule, QADataModule), (module, data)):
        torch.manual_seed(0)
        model, source = module_kind(folder), data_kind(records, records, **tiny_qa.WINDOWS)
        trainer(tmp_path, max_epochs=1).fit(model, source)
        weights.append(model.model.qa_outputs.weight)
    assert source.show_batch(limit=1)[0]["window"].startswith("[CLS]")
    assert called == {*of_data, *of_module} and torch.equal(*weights)
    assert source._model.unanswerable is False
    batch = next(iter(source.val_dataloader()))
    inputs = {name: batch[name] for name in ("input_ids", "token_type_ids") if name in batch}
    torch.testing.assert_close(model.eval()._unpadded(inputs, batch["lengths"]), model(batch))
    assert importlib.import_module("relit.lit_modules._losses").Term._fields == ("total", "size")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_task_written_on_the_base_datamodule_still_works(streaming):
    class Doubling:
        def _encode(self, records, split, notes):
            return [{"n": 2 * record["n"]} for record in records]

    with pytest.warns(DeprecationWarning):

        class Old(Doubling, BaseDataModule):
            _fields = ("n",)

            def _record_schema(self):
                return pa.schema({"n": pa.int64()})

            def _parse(self, record, labelled):
                return {"n": int(record["n"])}

            def _example_schema(self, split):
                return pa.schema({"n": pa.int64()})

            def _count(self, batch):
                return {"loss": int(batch["n"].sum())}

    with warnings.catch_warnings(action="error"):

        class Child(Old):
            pass

    (batch,) = Child(
        [{"m": "1"}, {"m": "2"}], columns={"n": "m"}, streaming=streaming
    ).train_dataloader()
    assert sorted(batch["n"].tolist()) == [2, 4] and batch["step_counts"]["loss"] == 6
