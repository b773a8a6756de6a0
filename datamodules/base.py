"""What every DataModule does: sources, splits, the handshake with the module, and loaders."""

import copy
from collections.abc import Callable
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from lightning import LightningDataModule
from torch.utils.data import default_collate

from relit.models.loading import TokenizerSource, load_tokenizer
from relit.models.tokenizer_state import tokens_beyond
from relit.run import revisions
from relit.run.directory import RunDirectory
from relit.runtime import ranks
from relit.runtime.advice import NoValidationData, hide_needless_advice
from relit.runtime.errors import RelitError
from relit.runtime.interruption import Interrupted
from relit.runtime.log import log
from relit.tasks.handshake import DataInfo, MeetsData, ModelInfo, WatchesSignals
from relit.tasks.named_sets import name_of, split_of

from .core.old_hooks import OldHooks
from .core.searching import search_split
from .loader import ResumableLoader, may_reorder
from .pipeline.batching import LoadedBatcher
from .pipeline.cache import Cache, default_folder
from .pipeline.costs import list_lengths
from .pipeline.description import SPLITS_OF_STAGE, DataOptions, Task
from .pipeline.loader import Balancing, SplitLoader
from .pipeline.notes import Notes
from .pipeline.order import longest_first
from .pipeline.policy import Policy
from .pipeline.preparation import Preparation, Prepared, identity_of
from .pipeline.skipped import SkippedRecords
from .sources.faults import BadRecord
from .streaming.batching import StreamBatcher
from .streaming.loader import StreamLoader
from .streaming.preparation import StreamPreparation, check_options


# A dataclass, so that each task inherits these arguments and their help instead of repeating them.
@dataclass(eq=False, repr=False)
class BaseDataModule(LightningDataModule, OldHooks):
    """Splits and loads any map-style data set, resumably. `TaskDataModule` builds on it.

    It prints each split's size, and warns of whatever was cut or left out. With
    `bad_records: skip` it writes the run's `skipped.jsonl`.

    Args:
        train: A file, folder, glob, URL or hub data set; in Python also a list or a data set.
        val: Validation data, in the same forms; or named sets, as in {news: a.tsv, web: b.tsv}.
        test: Test data, in the same forms as `val`.
        predict: Data to predict, which needs no labels.
        val_fraction: The share of `train` held out for validation, in place of `val`.
        test_fraction: The share of `train` held out for testing, in place of `test`.
        columns: Maps a field to its name in your data, as in {context: passage}; to its number
            from 0, for tables with no header; or to a list of columns.
        quoting: csv if a table's double quotes enclose cells, or none if they are plain text. By
            default the file decides.
        bad_records: stop, or skip to leave them out and list them in the run's skipped.jsonl.
        batch_size: Training examples per device and micro-batch.
        eval_batch_size: The same outside training; `batch_size` by default.
        num_workers: Processes per rank that prepare batches. It does not affect the result.
        seed: Decides the order and each example's randomness.
        split_seed: Decides which records the two fractions hold out; `seed` by default.
        tokenizer: A name, folder or tokenizer; the module's by default.
        collator: Makes a batch from a list of examples, in place of the task's own padding.
        cache_dir: Where tokenised data is kept; $RELIT_CACHE or ~/.cache/relit by default.
        streaming: Read and tokenise shards as they are due. Batch sizes then count records.
        mixture: Streams these folders or files beneath `train` by weight, as in {web: 3, code: 1}.
        epoch_size: Records in a stream's epoch; a mixture needs it. Sources run on across epochs.
        shuffle_window: How many of a source's shards are open, and shuffled together, at a time.
        shard_cache_dir: A folder for shards on each node's own disk; in $TMPDIR by default.
        shard_cache_gb: The size limit of that folder.

    Raises:
        RelitError: If options conflict or are out of range, a set's name cannot be used, or a
            split that is needed is missing, empty or cannot be read.
    """

    train: Any = None
    val: Any = None
    test: Any = None
    predict: Any = None
    _: KW_ONLY
    val_fraction: float = 0.0
    test_fraction: float = 0.0
    # `str` comes first, or a config's quoted "0", which names a column, would become a number.
    columns: dict[str, str | int | list[str | int]] | None = None
    quoting: Literal["csv", "none"] | None = None
    bad_records: Literal["stop", "skip"] = "stop"
    batch_size: int = 16
    eval_batch_size: int | None = None
    num_workers: int = 0
    seed: int = 0
    split_seed: int | None = None
    tokenizer: TokenizerSource | None = None
    collator: Callable[[list[Any]], Any] | None = None
    cache_dir: str | Path | None = None
    streaming: bool = False
    mixture: dict[str, float] | None = None
    epoch_size: int | None = None
    shuffle_window: int = 8
    shard_cache_dir: str | Path | None = None
    shard_cache_gb: float = 20.0

    def __post_init__(self) -> None:
        super().__init__()
        hide_needless_advice()
        for name, least in (("batch_size", 1), ("eval_batch_size", 1), ("num_workers", 0)):
            if getattr(self, name) is not None and getattr(self, name) < least:
                raise RelitError(f"{name} must be at least {least}, not {getattr(self, name)}")
        self._options.check()
        check_options(self._options, self.streaming)
        self._skipped = SkippedRecords()
        self._revisions: revisions.Commits = {}
        self._stream_notes = Notes()
        self._balancing = Balancing()
        self.model_info = ModelInfo()
        self._tokenizer: Any = None
        self._tokenizer_fault = ""
        self._prepared: dict[str, Prepared] = {}
        self._watchers: list[WatchesSignals] = []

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
        if stage == "fit":  # An earlier fit may have resumed a run that does not balance.
            self._balancing = Balancing()
        prepared = self._prepare(stage, interruptible=False)
        for split in (split for split in prepared if split not in self._prepared):
            unit = "records, streamed" if self.streaming else "examples"
            log.info(f"{split}: {len(prepared[split].dataset):,} {unit}")
            prepared[split].warn_of_losses(self._options.label(split))
        for split in prepared:
            self._skipped.start(split, prepared[split].bad)
        self._prepared |= prepared
        if module := self.attached_module():
            module._meet_data(self.data_info())

    def teardown(self, stage: str) -> None:
        if self.streaming:
            self._stream_notes.report(self._options.label)
        if self.bad_records == Policy.SKIP:
            shared = self._skipped.share()
            self._write_skipped(stage)
            ranks.gathered(None)  # Every rank reads its counts from the file.
            self._skipped.finish(shared, self._options, SPLITS_OF_STAGE[stage])

    def state_dict(self) -> dict[str, Any]:
        """The bad records that training has met. Lightning asks all ranks, at each checkpoint."""
        if self.bad_records == Policy.SKIP:
            self._skipped.share()
            if self.trainer is not None and self.trainer.state.fn == "fit":
                self._write_skipped("fit")
        return {"skipped": state} if (state := self._skipped.state()) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._skipped.restore(state_dict.get("skipped", []))

    def train_dataloader(self) -> ResumableLoader:
        return self._loader("train")

    def val_dataloader(self) -> ResumableLoader | dict[str, ResumableLoader] | list[Any]:
        return self._loaders("val") if self._has("val") else NoValidationData()

    def test_dataloader(self) -> ResumableLoader | dict[str, ResumableLoader]:
        return self._loaders("test")

    def predict_dataloader(self) -> ResumableLoader:
        return self._loader("predict")

    def show_batch(self, model: Any = None, *, split: str = "train", limit: int = 4) -> Any:
        """A split's first examples as the model gets them: a table of text, or a picture.

        Args:
            model: The module whose tokenizer and sizes apply; by default the one last run with.
            split: train, val, test or predict; or a named set, as in val.news. Of several sets,
                the first is shown.
            limit: How many examples; in a stream, records.
        """
        if limit < 1:
            raise RelitError(f"limit must be at least 1, not {limit}")
        if isinstance(model, str):
            raise RelitError(
                f"show_batch takes the module first; write show_batch(split={model!r})"
            )
        view = self._view(model, split)
        view.batch_size = view.eval_batch_size = limit
        batches: Any = iter(view._loader(self._options.required(split)[0]))
        with closing(batches):
            return view._preview(next(batches))

    def find_bad_records(
        self, split: str = "train", sample: int | None = None, *, model: Any = None
    ) -> list[BadRecord]:
        """All of a split's bad records, each with its `origin` and `cause`. It fills the cache.

        Args:
            split: train, val, test or predict; or one named set, as in val.news.
            sample: Read only so many records of a stream, and transform only so many examples.
            model: The module whose tokenizer and sizes apply; by default the one last run with.
        """
        view = self._view(model, split)
        view.bad_records = Policy.LIST  # type: ignore[assignment]
        view._begin_preparing(interruptible=False)
        search = partial(search_split, view._configure, view._preparation)
        return [bad for key in self._options.keys(split) for bad in search(key, sample)]

    def attached_module(self) -> MeetsData | None:
        """The relit module that the trainer runs with this data, if there is one."""
        module = self.trainer and self.trainer.lightning_module
        return module if isinstance(module, MeetsData) else None

    def data_info(self) -> DataInfo:
        return DataInfo(self._tokenizer)

    def __getstate__(self) -> dict[str, Any]:
        # Spawned workers need no copy of the model.
        return self.__dict__ | {"trainer": None, "_watchers": []}

    # `TaskDataModule` replaces these three.

    def _configure(self) -> None:
        pass

    def _task(self) -> Task:
        collate = partial(_collate_plainly, self.collator or default_collate)
        return Task(type(self).__qualname__, collate, self._tokenizer)

    def _preview(self, batch: Any) -> Any:
        return batch

    # The machinery.

    @property
    def _options(self) -> DataOptions:
        return DataOptions.of(self)

    def _has(self, split: str) -> bool:
        return self._options.source(split) is not None

    def _set_names(self, split: str) -> list[str]:
        return self._options.names(split)

    def _view(self, model: Any, split: str) -> Self:
        """A copy with no trainer, so that looking at the data changes nothing about a later fit."""
        self._options.required(split)
        view = copy.copy(self)
        view._prepared, view._stream_notes, view._skipped = {}, Notes(), SkippedRecords()
        view.num_workers = 0
        module = self.attached_module() if model is None else model
        if isinstance(module, MeetsData):
            view.model_info = module.model_info()
        return view

    def _prepare(self, stage: str | None, interruptible: bool) -> dict[str, Prepared]:
        splits = SPLITS_OF_STAGE[stage]
        if stage is not None:
            self._options.required(splits[0])
        known = self._revisions
        if self.trainer is not None and self._signal_watchers():  # Requeue keeps the run's record.
            known = known | revisions.recorded(RunDirectory(self.trainer.default_root_dir))
        with revisions.pinning(known) as used:
            self._begin_preparing(interruptible)
            self._configure()
            preparation = self._preparation()
            prepared = {key: preparation.examples(key) for key in self._options.keys(*splits)}
        self._revisions = self._revisions | used
        return prepared

    def _begin_preparing(self, interruptible: bool) -> None:
        self._watchers = self._signal_watchers() if interruptible else []
        for watcher in self._watchers:
            watcher._watch(self.trainer)
        if module := self.attached_module():
            self.model_info = module.model_info()
        self._tokenizer = self._choose_tokenizer()

    def _choose_tokenizer(self) -> Any:
        info, is_own = self.model_info, self.tokenizer is not None
        tokenizer = info.tokenizer if self.tokenizer is None else load_tokenizer(self.tokenizer)
        # The module's tokenizer is refused only by a task that encodes with it.
        if tokenizer is None:
            self._tokenizer_fault = info.tokenizer_fault
        else:
            self._tokenizer_fault = tokens_beyond(tokenizer, info.vocab_size) or ""
            if is_own and self._tokenizer_fault:
                raise RelitError(self._tokenizer_fault)
        return tokenizer

    def _preparation(self) -> Preparation:
        folder = Path(self.cache_dir).expanduser() if self.cache_dir else default_folder()
        cache = Cache(folder, lambda: any(watcher._signalled() for watcher in self._watchers))
        kind = StreamPreparation if self.streaming else Preparation
        return kind(self._options, self._task(), cache)

    def _loaders(self, split: str) -> ResumableLoader | dict[str, ResumableLoader]:
        """Named sets have a loader each, and Lightning runs them one after another."""
        loaders = {name_of(key): self._loader(key) for key in self._options.required(split)}
        return loaders.get("", loaders)

    def _loader(self, split: str) -> ResumableLoader:
        self._options.required(split)
        if split not in self._prepared:
            self.setup({"train": "fit", "val": "validate"}.get(split_of(split), split_of(split)))
        prepared, task = self._prepared[split], self._task()
        size = self.batch_size if split == "train" else self.eval_batch_size or self.batch_size
        options: dict[str, Any] = {"seed": self.seed, "num_workers": self.num_workers}
        dataset, policy = prepared.dataset, self._options.policy
        if task.count is None and not self.streaming:  # The user's data set is taken as it is.
            collate = partial(_collate_plainly, self.collator or default_collate)
            task = replace(task, collate=collate, transform=None)
        work = dataset, task, split, self.seed, policy, self._options.label(split)
        batcher = partial(StreamBatcher if self.streaming else LoadedBatcher, *work)
        kind = StreamLoader if self.streaming else SplitLoader
        shared = self._stream_notes, self._skipped, self._balancing
        loader = kind(dataset, size, batcher, split, *shared, **options)
        sortable = not self.streaming and self.attached_module()
        if task.sort_column and sortable and may_reorder(self.trainer, split):
            loader._fixed_order = longest_first(list_lengths(dataset, task.sort_column))
        loader._identity = identity_of(split, self._prepared) | {"seed": self._options.stored_seed}
        loader._for_training = split == "train"  # A callback may read the others at any moment.
        loader._follow(self.trainer)
        return loader

    def _write_skipped(self, stage: str) -> None:
        trainer = self.trainer
        if trainer and trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            run = RunDirectory(trainer.default_root_dir)
            self._skipped.write(run, self._options, SPLITS_OF_STAGE[stage])

    def _signal_watchers(self) -> list[WatchesSignals]:
        callbacks = getattr(self.trainer, "callbacks", [])
        return [callback for callback in callbacks if isinstance(callback, WatchesSignals)]


def _collate_plainly(collate: Callable[[list[Any]], Any], examples: list[Any], split: str) -> Any:
    return collate(examples)
