"""From a DataModule's sources to its examples: read, check, split, encode, each step cached."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from relit.runtime.errors import RelitError
from relit.runtime.progress import Progress
from relit.runtime.seeds import digest

from ..splits import split_indices, split_subsets
from .cache import Cache, Part
from .checking import BOOKKEEPING, PART_SIZE, checked, in_parts

if TYPE_CHECKING:
    from ..base import BaseDataModule

CARVED = ("train", "val", "test")


@dataclass
class Prepared:
    dataset: Any
    # Equal for equal content and settings, wherever the files lie.
    identity: dict[str, Any] = field(default_factory=dict)
    notes: Counter[str] = field(default_factory=Counter)


def tokenizer_key(tokenizer: Any) -> str:
    """Changes whenever the tokenizer could encode a text differently."""
    if not tokenizer.is_fast:
        return digest([type(tokenizer).__name__, tokenizer.get_vocab(), repr(tokenizer)])
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    # These two record the latest call's arguments.
    description |= {"truncation": None, "padding": None}
    return digest([description, tokenizer.special_tokens_map, tokenizer.split_special_tokens])


class Preparation:
    def __init__(self, data: "BaseDataModule", cache: Cache) -> None:
        self._data = data
        self._cache = cache
        self._records: dict[str, Prepared] = {}

    def records(self, split: str) -> Prepared:
        if split not in self._records:
            if split == "train" or self._data._fraction(split):
                self._records |= self._carve(self._read("train"))
            else:
                self._records[split] = self._read(split)
        return self._records[split]

    def examples(self, split: str) -> Prepared:
        data, records = self._data, self.records(split)
        schema = data._example_schema(split)
        if schema is None:
            return Prepared(records.dataset, records.identity | data._settings(), records.notes)
        identity = records.identity | data._settings()
        tokenizer = data._tokenizer
        key = [data._name(), split, identity, tokenizer and tokenizer_key(tokenizer)]
        table = self._cache.table(key, schema, self._parts(records.dataset, split))
        if len(table.dataset) == 0:
            raise RelitError(f"{data._label(split)} gives no examples")
        if tokenizer is not None:
            identity["vocabulary"] = digest(tokenizer.get_vocab())
        return Prepared(table.dataset, identity, records.notes + table.notes)

    def _parts(self, records: Any, split: str) -> Iterator[Callable[[], Part]]:
        progress = Progress(f"tokenising {self._data._label(split)}: record", len(records))

        def make(start: int) -> Part:
            progress.skip_to(start)
            part = self._encode(records, start, split)
            progress.advance(min(PART_SIZE, len(records) - start))
            return part

        return (partial(make, start) for start in range(0, len(records), PART_SIZE))

    def _encode(self, records: Any, start: int, split: str) -> Part:
        notes: Counter[str] = Counter()
        rows = records.with_format("arrow")[start : start + PART_SIZE].to_pylist()
        return Part(list(self._data._encode(rows, split, notes)), notes)

    def _read(self, split: str) -> Prepared:
        data = self._data
        schema = data._record_schema()
        if schema is None:
            return Prepared(data._dataset_as_given(split))
        key = [data._name(), split, data._signature(split), data.columns]
        parse = partial(data._parse, labelled=split != "predict")
        read = Progress(f"reading {data._label(split)}: record").over(data._read(split))
        rows = checked(read, parse, data._unique_field, data._group_field)
        table = self._cache.table(
            key, pa.schema([*schema, *BOOKKEEPING]), in_parts(rows, data._label(split))
        )
        return Prepared(table.dataset, {"content": table.fingerprint}, table.notes)

    def _carve(self, whole: Prepared) -> dict[str, Prepared]:
        """Split the training source by `val_fraction` and `test_fraction`."""
        data = self._data
        fractions = [data.val_fraction, data.test_fraction]
        if not any(fractions):
            return {"train": whole}
        subsets: Iterable[Any]
        if data._group_field is None:
            unit, count = "records", len(whole.dataset)
            subsets = split_subsets(whole.dataset, fractions, data.seed)
        else:
            groups, group_of = np.unique(whole.dataset.data["group"], return_inverse=True)
            unit, count = f"different values of {data._group_field!r}", len(groups)
            subsets = (
                whole.dataset.select(np.flatnonzero(np.isin(group_of, chosen)))
                for chosen in split_indices(count, fractions, data.seed)
            )
        identity = whole.identity | {
            "seed": data.seed,
            "val_fraction": data.val_fraction,
            "test_fraction": data.test_fraction,
        }
        carved = {}
        for split, subset in zip(CARVED, subsets, strict=True):
            if split == "train":
                carved[split] = Prepared(subset, identity, whole.notes)
            elif len(subset):
                carved[split] = Prepared(subset, identity)
            elif data._fraction(split):
                raise RelitError(
                    f"{split}_fraction {data._fraction(split)} leaves the {split} set empty: "
                    f"{data._label('train')} has only {count} {unit}"
                )
        return carved
