"""The DataModule that all tasks share: sources, splits, the handshake and loaders."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from lightning import LightningDataModule
from torch.utils.data import default_collate

from relit.models.loading import TokenizerSource, load_tokenizer
from relit.runtime import ranks
from relit.runtime.advice import NoValidationData, hide_needless_advice
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.tasks.handshake import DataOffer, ModelOffer, Negotiates, WatchesSignals

from . import preview
from .loader import ResumableLoader, may_reorder
from .pipeline.batching import TaskBatcher
from .pipeline.cache import Cache, Interrupted, default_folder
from .pipeline.order import longest_first
from .pipeline.preparation import Preparation, Prepared
from .sources.reading import read_records, source_signature
from .streaming.loader import Notes, StreamLoader
from .streaming.preparation import StreamPreparation, check_options

# `fit` reads the test set too, so that a fault in it shows before training, not after.
_SPLITS_OF_STAGE = {
    None: ("train", "val", "test", "predict"),
    "fit": ("train", "val", "test"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}


# A dataclass, so that each task inherits these arguments and their help instead of repeating them.
@dataclass(eq=False, repr=False)
class BaseDataModule(LightningDataModule):
    """Splits and loads any map-style data set, resumably. The task DataModules build on it.

    Args:
        train: A file, folder, glob, URL or hub data set; in Python also a list or a data set.
        val: Validation data, in the same forms.
        test: Test data, in the same forms.
        predict: Data to predict, which needs no labels.
        val_fraction: The share of `train` held out for validation, in place of `val`.
        test_fraction: The share of `train` held out for testing, in place of `test`.
        columns: Maps a field to its name in your data, as in {context: passage}.
        batch_size: Training examples per device and micro-batch.
        eval_batch_size: The same outside training; `batch_size` by default.
        num_workers: Processes per rank that prepare batches. It does not affect the result.
        seed: Decides the splits, the order and each example's randomness.
        tokenizer: A name, folder or tokenizer; the module's by default.
        collator: Makes a batch from a list of examples, in place of the task's own padding.
        cache_dir: Where tokenised data is kept; $RELIT_CACHE or ~/.cache/relit by default.
        streaming: Read and tokenise shards as they are due. Batch sizes then count records.
        mixture: Streams these folders or files beneath `train` by weight, as in {web: 3, code: 1}.
        epoch_size: Records in a stream's epoch; a mixture needs it. Sources run on across epochs.
        shuffle_window: How many of a source's shards are open, and shuffled together, at a time.
        shard_cache_dir: A folder for shards on each node's own disk; in $TMPDIR by default.
        shard_cache_gb: The size limit of that folder.
    """

    train: Any = None
    val: Any = None
    test: Any = None
    predict: Any = None
    _: KW_ONLY
    val_fraction: float = 0.0
    test_fraction: float = 0.0
    columns: dict[str, str] | None = None
    batch_size: int = 16
    eval_batch_size: int | None = None
    num_workers: int = 0
    seed: int = 0
    tokenizer: TokenizerSource | None = None
    collator: Callable[[list[Any]], Any] | None = None
    cache_dir: str | Path | None = None
    streaming: bool = False
    mixture: dict[str, float] | None = None
    epoch_size: int | None = None
    shuffle_window: int = 8
    shard_cache_dir: str | Path | None = None
    shard_cache_gb: float = 20.0

    _fields: ClassVar[tuple[str, ...]] = ()
    _label_fields: ClassVar[tuple[str, ...]] = ()
    _unique_field: ClassVar[str | None] = None
    # Records that agree in this field stay on one side of a split.
    _group_field: ClassVar[str | None] = None
    # Evaluation batches examples by the length of this column, where a batch runs to its longest.
    _sort_column: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        super().__init__()
        hide_needless_advice()
        for split in ("val", "test"):
            if self._fraction(split) and getattr(self, split) is not None:
                raise RelitError(f"give either {split} or {split}_fraction, not both")
        fractions = (self.val_fraction, self.test_fraction)
        if min(fractions) < 0 or sum(fractions) > 1 - 1e-9:
            raise RelitError(
                "val_fraction and test_fraction must be at least 0 and total less than 1, "
                f"but are {self.val_fraction} and {self.test_fraction}"
            )
        for name, least in (("batch_size", 1), ("eval_batch_size", 1), ("num_workers", 0)):
            if getattr(self, name) is not None and getattr(self, name) < least:
                raise RelitError(f"{name} must be at least {least}, not {getattr(self, name)}")
        check_options(self)
        self._stream_notes = Notes()
        self._model = ModelOffer()
        self._tokenizer: Any = None
        self._prepared: dict[str, Prepared] = {}

    def prepare_data(self) -> None:
        """Fill the cache. Lightning calls this in one process per node."""
        try:
            self._prepare(self.trainer.state.fn if self.trainer else None, interruptible=True)
        except Interrupted:
            pass  # In `setup` the ranks agree to leave.
        except RelitError:
            # The other ranks wait at a barrier; in `setup` all of them meet this error together.
            if ranks.world_size() == 1:
                raise

    def setup(self, stage: str | None = None) -> None:
        for watcher in self._signal_watchers():
            watcher._leave_if_signalled(self.trainer)
        prepared = self._prepare(stage, interruptible=False)
        for split in (split for split in prepared if split not in self._prepared):
            unit = "records, streamed" if self.streaming else "examples"
            log.info(f"{split}: {len(prepared[split].dataset):,} {unit}")
            for note, count in (+prepared[split].notes).items():
                log.warning(f"{self._label(split)}: {note}: {count:,}")
        self._prepared |= prepared
        if module := self._partner():
            module._accept(self._answer())

    def teardown(self, stage: str) -> None:
        if self.streaming:
            self._stream_notes.report(self._label)

    def train_dataloader(self) -> ResumableLoader:
        return self._loader("train")

    def val_dataloader(self) -> ResumableLoader | list[Any]:
        return self._loader("val") if self._has("val") else NoValidationData()

    def test_dataloader(self) -> ResumableLoader:
        return self._loader("test")

    def predict_dataloader(self) -> ResumableLoader:
        return self._loader("predict")

    def show_batch(self, model: Any = None, *, split: str = "train", limit: int = 4) -> Any:
        """A split's first examples as the model gets them: a table of text, or a picture.

        Args:
            model: The module whose tokenizer and sizes apply; by default the one last run with.
            split: train, val, test or predict.
            limit: How many examples; in a stream, records.
        """
        return preview.show_batch(self, model, split, limit)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"trainer": None}  # Spawned workers need no copy of the model.

    # What a task defines, in the order in which data passes through it.

    def _negotiate(self, preparation: Preparation) -> None:
        """Check the options against `_model` and `_tokenizer`; build what training data decides."""

    def _signature(self, split: str) -> Any:
        """Changes whenever `_read` or `_parse` may give something else."""
        return source_signature(getattr(self, split), name=split)

    def _read(self, split: str) -> Iterator[tuple[str, dict[str, Any]]]:
        optional = self._label_fields if split == "predict" else ()
        source = getattr(self, split)
        return read_records(
            source, fields=self._fields, columns=self.columns, name=split, optional=optional
        )

    def _streamed(self, source: Any, split: str) -> Any:
        """What a stream reads in place of `_read`: a source of records, or `OwnFiles`."""
        return source

    def _parse_options(self) -> Any:
        """The options that shape `_parse`. They must hold across the resume of a stream."""

    def _record_schema(self) -> pa.Schema | None:
        """The columns that `_parse` returns. None takes the user's data set as it is."""
        return None

    def _parse(self, record: dict[str, Any], labelled: bool) -> dict[str, Any] | None:
        """Check one record, raising RelitError with the cause. None skips and counts a blank."""
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """The options that shape examples. They key the cache and must hold across a resume."""
        return {}

    def _example_schema(self, split: str) -> pa.Schema | None:
        """The columns that `_encode` yields. None makes each record an example."""
        return None

    def _encode(
        self, records: list[dict[str, Any]], split: str, notes: Counter[str]
    ) -> Iterable[dict[str, Any]]:
        """Tokenise, once. Count in `notes` whatever is cut or cannot be used."""
        raise NotImplementedError

    def _transform(self, example: Any, rng: np.random.Generator, split: str) -> Any:
        """Work on one example in a worker. `rng` is new each epoch, and fixed in evaluation."""
        return example

    def _collate(self, examples: list[Any], split: str) -> Any:
        return (self.collator or default_collate)(examples)

    def _count(self, batch: Any) -> dict[str, int]:
        """What each loss component of the batch is a sum over, by the component's name."""
        raise NotImplementedError

    def _shown(self, batch: Any) -> Any:
        return batch

    def _answer(self) -> DataOffer:
        return DataOffer(tokenizer=self._tokenizer)

    # The machinery.

    def _prepare(self, stage: str | None, interruptible: bool) -> dict[str, Prepared]:
        splits = _SPLITS_OF_STAGE[stage]
        if stage is not None and not self._has(splits[0]):
            raise RelitError(f"there is no {splits[0]} data; set data.{splits[0]}")
        watchers = self._signal_watchers() if interruptible else []
        for watcher in watchers:
            watcher._watch()
        if module := self._partner():
            self._model = module._offer()
        given = self.tokenizer
        self._tokenizer = self._model.tokenizer if given is None else load_tokenizer(given)
        folder = Path(self.cache_dir).expanduser() if self.cache_dir else default_folder()
        cache = Cache(folder, lambda: any(watcher._signalled() for watcher in watchers))
        preparation = (StreamPreparation if self.streaming else Preparation)(self, cache)
        self._negotiate(preparation)
        return {split: preparation.examples(split) for split in splits if self._has(split)}

    def _loader(self, split: str) -> ResumableLoader:
        if not self._has(split):
            raise RelitError(f"there is no {split} data; set data.{split}")
        if split not in self._prepared:
            self.setup({"train": "fit", "val": "validate"}.get(split, split))
        prepared = self._prepared[split]
        size = self.batch_size if split == "train" else self.eval_batch_size or self.batch_size
        loader: ResumableLoader
        if self.streaming:
            loader = StreamLoader(prepared.dataset, size, self, split)
        else:
            loader = ResumableLoader(
                prepared.dataset,
                size,
                shuffle=split == "train",
                seed=self.seed,
                collate_fn=self.collator,
                num_workers=self.num_workers,
            )
            if self._fields:
                loader._batcher = TaskBatcher(prepared.dataset, self, split)
            if self._sort_column and self._partner() and may_reorder(self.trainer, split):
                loader._fixed_order = longest_first(prepared.dataset.data[self._sort_column])
        loader._identity = prepared.identity
        if split == "train" and "val" in self._prepared:
            # Best scores and early stopping carry over, so they must stay comparable.
            loader._identity = prepared.identity | {"val": self._prepared["val"].identity}
        loader._for_training = split == "train"  # A callback may read the others at any moment.
        loader._follow(self.trainer)
        return loader

    def _dataset_as_given(self, split: str) -> Any:
        source = getattr(self, split)
        is_location = isinstance(source, str | os.PathLike)
        dataset = [record for _, record in self._read(split)] if is_location else source
        if not hasattr(dataset, "__len__"):
            raise RelitError(f"{self._label(split)} is not a map-style data set")
        if len(dataset) == 0:
            raise RelitError(f"{self._label(split)} has no records")
        return dataset

    def _require_tokenizer(self) -> Any:
        if self._tokenizer is None:
            how = "" if self.trainer else ", and pass the module to show_batch"
            raise RelitError(
                f"{self._name()} has no tokenizer; give it or the module `tokenizer`{how}"
            )
        size, limit = len(self._tokenizer), self._model.vocab_size
        if self.tokenizer is not None and limit is not None and size > limit:
            raise RelitError(f"the tokenizer has {size:,} tokens, the model only {limit:,}")
        return self._tokenizer

    def _transforms(self) -> bool:
        return type(self)._transform is not BaseDataModule._transform

    def _partner(self) -> Negotiates | None:
        module = self.trainer and self.trainer.lightning_module
        return module if isinstance(module, Negotiates) else None

    def _signal_watchers(self) -> list[WatchesSignals]:
        callbacks = getattr(self.trainer, "callbacks", [])
        return [callback for callback in callbacks if isinstance(callback, WatchesSignals)]

    def _fraction(self, split: str) -> float:
        return getattr(self, f"{split}_fraction", 0.0)

    def _has(self, split: str) -> bool:
        return getattr(self, "train" if self._fraction(split) else split) is not None

    def _label(self, split: str) -> str:
        source = getattr(self, "train" if self._fraction(split) else split)
        named = isinstance(source, str | os.PathLike)
        return f"the {split} data in {source}" if named else f"the {split} data"

    def _name(self) -> str:
        return type(self).__qualname__
