"""All that the pipeline knows of a DataModule: where its data lies, and what its task does."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from relit.runtime.errors import RelitError
from relit.tasks.named_sets import name_of, split_of

from ..sources.files import file_signature
from ..sources.formats import Records
from ..sources.naming import Columns, Quoting, ReadOptions
from ..sources.own_files import OwnFiles
from ..sources.reading import read_source, source_signature
from .checking import Encode, Row
from .named_sets import named_sets
from .policy import Policy

SPLITS = ("train", "val", "test", "predict")
# `fit` reads the test set too, so that a fault in it shows before training, not after.
SPLITS_OF_STAGE = {
    None: SPLITS,
    "fit": ("train", "val", "test"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}


@dataclass(frozen=True)
class DataOptions:
    """Those of `BaseDataModule`'s arguments that say which records each split has.

    Throughout the pipeline a `split` may also be the key of a named set, such as "val.matched".
    """

    train: Any
    val: Any
    test: Any
    predict: Any
    val_fraction: float
    test_fraction: float
    columns: Columns | None
    quoting: Quoting | None
    bad_records: str
    seed: int
    split_seed: int
    mixture: dict[str, float] | None
    epoch_size: int | None
    shuffle_window: int
    shard_cache_dir: str | Path | None
    shard_cache_gb: float
    # The sources of the named sets, by split and name.
    sets: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, data: Any) -> Self:
        options = {one.name: getattr(data, one.name) for one in fields(cls) if one.name != "sets"}
        # Training data has no named sets, so a mapping there shows what one source looks like.
        keys = [
            *getattr(data, "source_keys", ()),
            *(data.train if type(data.train) is dict else ()),
        ]
        source_keys = dict.fromkeys(key for key in keys if type(key) is str)
        columns = getattr(data, "record_fields", ())
        options["sets"] = {
            split: named_sets(split, options[split], source_keys, columns)
            for split in ("val", "test")
        }
        if options["split_seed"] is None:
            options["split_seed"] = options["seed"]
        return cls(**options)

    def check(self) -> None:
        for split in ("val", "test"):
            if getattr(self, f"{split}_fraction") and getattr(self, split) is not None:
                raise RelitError(f"give either {split} or {split}_fraction, not both")
        fractions = (self.val_fraction, self.test_fraction)
        if min(fractions) < 0 or sum(fractions) > 1 - 1e-9:
            raise RelitError(
                "val_fraction and test_fraction must be at least 0 and total less than 1, "
                f"but are {self.val_fraction} and {self.test_fraction}"
            )
        if self.bad_records not in (Policy.STOP, Policy.SKIP):
            raise RelitError(f"bad_records is stop or skip, not {self.bad_records!r}")

    @property
    def policy(self) -> Policy:
        return Policy(self.bad_records)

    @property
    def stored_seed(self) -> int | str:
        """Both seeds as one value, which a run from before `split_seed` can be compared with."""
        is_apart = self.split_seed != self.seed and (self.val_fraction or self.test_fraction)
        return f"{self.seed} with split_seed {self.split_seed}" if is_apart else self.seed

    def fraction(self, split: str) -> float:
        return getattr(self, f"{split}_fraction", 0.0)

    def names(self, split: str) -> list[str]:
        return list(self.sets.get(split, ()))

    def keys(self, *splits: str) -> list[str]:
        """Of these splits, each that has data; and in the place of one with named sets, those."""
        return [
            key
            for split in splits
            for key in [f"{split}.{name}" for name in self.names(split)] or [split]
            if self.source(key) is not None
        ]

    def required(self, split: str) -> list[str]:
        """The `keys` of a split that has to have data."""
        if split not in (known := dict.fromkeys([*SPLITS, *self.keys(*SPLITS)])):
            raise RelitError(f"split is one of {', '.join(known)}, not {split!r}")
        if not (keys := self.keys(split)):
            raise RelitError(f"there is no {split} data; set data.{split}")
        return keys

    def source(self, split: str) -> Any:
        if name := name_of(split):
            return self.sets.get(split_of(split), {}).get(name)
        return getattr(self, "train" if self.fraction(split) else split)

    def location(self, split: str) -> str | None:
        source = self.source(split)
        return str(source) if isinstance(source, str | os.PathLike) else None

    def label(self, split: str) -> str:
        location = self.location(split)
        return f"the {split} data" if location is None else f"the {split} data in {location}"


def _as_given(source: Any, split: str) -> Any:
    return source


@dataclass(frozen=True)
class Task:
    """A DataModule's hooks, which `TaskDataModule` documents. One that is None is passed over.

    With no `parse` the user's data set is taken as it is. With no `count` the batches are for a
    foreign module, and get none of the fields of `relit.tasks.batches.Batch`.
    """

    name: str
    collate: Callable[[list[Any], str], Any]
    tokenizer: Any = None
    # It is part of every cache key, and changes when a user edits the hooks.
    code_key: str = ""
    # Examples are keyed by this too: what a user's hooks may have learnt in `configure_task`.
    state_key: Callable[[], str] = str
    fields: tuple[str, ...] = ()
    label_fields: tuple[str, ...] = ()
    list_fields: tuple[str, ...] = ()
    path_fields: tuple[str, ...] = ()
    unique_field: str | None = None
    group_field: str | None = None
    sort_column: str | None = None
    locate: Callable[[Any, str], Any] = _as_given
    parse: Callable[[Row, bool], Row | None] | None = None
    parse_settings: Callable[[], dict[str, Any]] = dict
    record_schema: pa.Schema | None = None
    encode: Encode | None = None
    example_settings: Callable[[], dict[str, Any]] = dict
    example_schema: Callable[[str], pa.Schema | None] | None = None
    transform: Callable[[Any, np.random.Generator, str], Any] | None = None
    count: Callable[[Any], dict[str, int]] | None = None

    def parser(self, split: str) -> Callable[[Row], Row | None]:
        parse, labelled = self.parse, split != "predict"
        return lambda record: record if parse is None else parse(record, labelled)

    def read_options(self, options: DataOptions, split: str) -> ReadOptions:
        return ReadOptions(
            self.fields,
            options.columns or {},
            options.quoting,
            optional=self.label_fields if split == "predict" else (),
            list_fields=self.list_fields,
            path_fields=self.path_fields,
        )

    def records(self, located: Any, options: DataOptions, split: str) -> Records:
        """(origin, record) for each record of what `locate` gave."""
        if isinstance(located, OwnFiles):
            return (record for group in located.groups for record in located.read(group))
        return read_source(located, self.read_options(options, split), split)


def located_signature(located: Any, split: str) -> Any:
    """It changes whenever the content of what `Task.locate` gave may have."""
    if isinstance(located, OwnFiles):
        return [list(map(file_signature, group)) for group in located.groups]
    return source_signature(located, name=split)
