"""The DataModule that a task subclasses, relit's own and yours alike."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from relit.run import versions
from relit.runtime.errors import RelitError
from relit.tasks.handshake import DataInfo
from relit.tasks.named_sets import split_of

from .base import BaseDataModule
from .pipeline.checking import is_blank, required
from .pipeline.code_key import code_key
from .pipeline.description import Row, Task
from .pipeline.padding import padded_batch
from .sources.naming import ReadOptions
from .sources.own_files import OwnFiles
from .sources.reading import source_class_names
from .streaming.preparation import training_sources


@dataclass(eq=False, repr=False)
class TaskDataModule(BaseDataModule):
    """Turns records into batches that a `BaseModule` trains on exactly, loaded or streamed.

    A subclass names its `record_fields`, and defines `count_targets` and most often
    `encode_records`. Its own options are dataclass fields. The hooks stand below in the order in
    which data passes through them; `split` is "train", "val", "test" or "predict". A RelitError
    from parsing, encoding or transforming marks its record as bad; see `bad_records`.

    It writes parsed records and examples to `cache_dir`, and warns of what `encode_records` notes.

    Attributes:
        record_fields: The fields of a record. `columns` can take them from other names.
        label_fields: Those of them that data to predict may lack.
        list_fields: Those that keep several `columns` as a list. Other fields join them.
        path_fields: Those that may name a file, relative to the file that holds the record.
        unique_field: No two parsed records of a split may agree in this field.
        group_field: Parsed records that agree in this field stay on one side of a split.
        sort_column: Evaluation batches examples by the length of this list, longest first.
        source_keys: The keys of a mapping that `locate_source` reads as one source. Under `val`
            and `test`, a mapping with other keys holds named sets.
        model_info: What the module has told about itself.

    Raises:
        RelitError: At a bad record, unless these are skipped and few; or if `record_fields`,
            `count_targets` or a needed tokenizer is missing.
    """

    record_fields: ClassVar[tuple[str, ...]] = ()
    label_fields: ClassVar[tuple[str, ...]] = ()
    list_fields: ClassVar[tuple[str, ...]] = ()
    path_fields: ClassVar[tuple[str, ...]] = ()
    unique_field: ClassVar[str | None] = None
    group_field: ClassVar[str | None] = None
    sort_column: ClassVar[str | None] = None
    source_keys: ClassVar[tuple[str, ...]] = ()

    @property
    def active_tokenizer(self) -> Any:
        """The tokenizer to encode with: the `tokenizer` argument's, or else the module's."""
        if self._tokenizer_fault:
            raise RelitError(self._tokenizer_fault)
        if self._tokenizer is None:
            how = "" if self.trainer else ", and pass the module to show_batch"
            raise RelitError(
                f"{type(self).__qualname__} has no tokenizer; give it or the module "
                f"`tokenizer`{how}"
            )
        return self._tokenizer

    def configure_task(self, records: Callable[[str], Any]) -> None:
        """Check the options against `model_info`, and build what the data decides.

        `records(split)` gives a split's parsed records as a `datasets.Dataset`, unless streaming.
        Those of named sets follow one another.
        """

    def locate_source(self, source: Any, split: str) -> Any:
        """What to read for the `source` that the user gave: anything that `train` may be."""
        return source

    def parse_record(self, record: dict[str, Any], labelled: bool) -> dict[str, Any] | None:
        """Check one record, raising RelitError with the cause. None skips and counts a blank.

        By default it keeps the `record_fields`, and requires them of a record that is not blank.
        """
        if not self.record_fields:
            raise RelitError(f"{type(self).__qualname__} must name its record_fields")
        if labelled and is_blank(record, self.record_fields):
            return None
        wanted = (f for f in self.record_fields if labelled or f not in self.label_fields)
        return {name: required(record, name) for name in wanted}

    def parse_settings(self) -> dict[str, Any]:
        """JSON values that shape `parse_record`. They key the cache, and hold across a resume."""
        return {}

    def record_schema(self) -> pa.Schema | None:
        """The columns that `parse_record` returns. By default they are inferred."""
        return None

    def encode_records(
        self, records: list[dict[str, Any]], split: str, notes: Counter[str]
    ) -> Iterable[dict[str, Any]]:
        """Make any number of examples of each parsed record, once. They are cached.

        Count in `notes`, under a phrase, whatever is cut or left out: the user is told. A record's
        `origin` names its file and line, for an error to start with.
        """
        return records

    def example_settings(self) -> dict[str, Any]:
        """JSON values that shape examples. They key the cache, and a resume refuses a change.

        By default they are the arguments that the subclass adds.
        """
        return versions.plain(self._added_options())

    def example_schema(self, split: str) -> pa.Schema | None:
        """The columns that `encode_records` yields. By default they are inferred."""
        return None

    def transform_example(self, example: Any, rng: np.random.Generator, split: str) -> Any:
        """Work on one example in a worker. `rng` is new each epoch, and fixed in evaluation."""
        return example

    def collate_examples(self, examples: list[Any], split: str) -> Any:
        """Make a batch, which is a dict.

        By default numbers become tensors, lists of them are padded on the right (`labels` with
        -100), and `input_ids` bring an `attention_mask` and their `lengths`.
        """
        if self.collator is not None:
            return dict(self.collator(examples))
        return padded_batch(examples, getattr(self._tokenizer, "pad_token_id", None) or 0)

    def count_targets(self, batch: Any) -> dict[str, int]:
        """For each term of the module's `loss_terms`, how many things it will sum in the batch."""
        raise RelitError(f"{type(self).__qualname__} must define count_targets")

    def preview_batch(self, batch: Any) -> Any:
        """What `show_batch` returns."""
        return batch

    def data_info(self) -> DataInfo:
        """What the module is told once the data is read."""
        return super().data_info()

    # The machinery.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # A subclass with an `__init__` of its own may keep its arguments under any name.
        data = super().__new__(cls)
        given = inspect.signature(cls.__init__).bind_partial(data, *args, **kwargs)
        given.apply_defaults()
        named = (p for p in given.signature.parameters.values() if p.default is not p.empty)
        positional = dict(list(zip(given.signature.parameters, (data, *args), strict=False))[1:])
        arguments = {p.name: given.arguments[p.name] for p in named} | positional | kwargs
        known = {field.name for field in fields(cls)}
        data.__dict__["_arguments"] = {k: v for k, v in arguments.items() if k not in known}
        return data

    def _added_options(self) -> dict[str, Any]:
        common = {field.name for field in fields(TaskDataModule)}
        added = (field.name for field in fields(self) if field.name not in common)
        return self.__dict__["_arguments"] | {name: getattr(self, name) for name in added}

    def _class_names(self, field: str) -> list[str]:
        """The names that a `ClassLabel` column of the training data gives to `field`."""
        source = next(iter(training_sources(self._options).values()))
        located = self.locate_source(source, "train")
        if isinstance(located, OwnFiles):
            return []
        options = ReadOptions(self.record_fields, self.columns or {})
        return source_class_names(located, options, field, "train")

    def _configure(self) -> None:
        def records(split: str) -> Any:
            keys = self._options.keys(split) or [split]
            sets = {key: self._preparation().records(key) for key in keys}
            self._consulted |= {key: prepared.identity for key, prepared in sets.items()}
            if len(sets) == 1:
                return sets[keys[0]].dataset
            from datasets import concatenate_datasets

            return concatenate_datasets([prepared.dataset for prepared in sets.values()])

        self._consulted: dict[str, Any] = {}
        self.configure_task(records)

    def _findings(self, records: Iterable[list[Row]], batches: Iterable[Any]) -> Iterable[str]:
        """Lines for `relit check`, from the parsed records or from a sample of the batches."""
        return ()

    def _preview(self, batch: Any) -> Any:
        return self.preview_batch(batch)

    def _task(self) -> Task:
        def by_split(hook: str, place: int) -> Any:
            return partial(_call_with_split, getattr(self, hook), place)

        def overrides(hook: str, place: int) -> Any:
            is_own = getattr(type(self), hook) is not getattr(TaskDataModule, hook)
            return by_split(hook, place) if is_own else None

        return replace(
            super()._task(),
            code_key=self._code_key(),
            state_key=self._state_key,
            fields=tuple(self.record_fields),
            label_fields=tuple(self.label_fields),
            list_fields=tuple(self.list_fields),
            path_fields=tuple(self.path_fields),
            unique_field=self.unique_field,
            group_field=self.group_field,
            sort_column=self.sort_column,
            locate=by_split("locate_source", 1),
            parse=self.parse_record,
            parse_settings=self.parse_settings,
            record_schema=self.record_schema(),
            encode=overrides("encode_records", 1),
            example_settings=self.example_settings,
            example_schema=by_split("example_schema", 0),
            transform=overrides("transform_example", 2),
            collate=by_split("collate_examples", 1),
            count=self.count_targets,
        )

    def _users_classes(self) -> list[type]:
        libraries = ("relit.", "lightning.", "builtins.", "abc.", "typing.")
        return [c for c in type(self).__mro__ if not f"{c.__module__}.".startswith(libraries)]

    def _code_key(self) -> str:
        """relit's own hooks declare their settings. A user's may read anything within reach."""
        if not (classes := self._users_classes()):
            return ""
        return code_key(classes, (self._added_options(), vars(self.model_info), self._tokenizer))

    def _state_key(self) -> str:
        """The records that `configure_task` read, and the attributes that the hooks name."""
        sources = ("train", "val", "test", "predict", "trainer")
        attributes = {name: value for name, value in vars(self).items() if name not in sources}
        return code_key(self._users_classes(), self._consulted, attributes)


def _call_with_split(hook: Callable[..., Any], place: int, *arguments: Any) -> Any:
    """Where the pipeline gives a named set's key, a task's hook is told only its split."""
    return hook(*arguments[:place], split_of(arguments[place]), *arguments[place + 1 :])
