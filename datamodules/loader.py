"""A loader that keeps no position of its own, and so has none to lose."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from torch.utils.data import DataLoader, default_collate

from relit.runtime import ranks, signals
from relit.runtime.errors import RelitError
from relit.tasks.named_sets import split_of

from .pipeline.batching import Batcher, PlainBatcher
from .pipeline.order import Step, StepLayout, epoch_order, steps


class _EpochSlot:
    """Where Lightning reports the epoch to a loader that follows no trainer."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class _FaultsAsValues:
    """Raised in a worker, a `RelitError` would come back with a traceback in its message."""

    def __init__(self, batcher: Any) -> None:
        self._batcher = batcher

    def __getitem__(self, step: Any) -> Any:
        try:
            return self._batcher[step]
        except RelitError as error:
            return error


def _unchanged(batches: Any) -> Any:
    return batches


def _start_worker(parent: int, worker_id: int) -> None:
    signals.obey_only(parent)


def may_reorder(trainer: Trainer | None, split: str) -> bool:
    """Whether the split is evaluated whole, with outputs that the module puts back in order."""
    if trainer is None or split == "train":
        return False
    if split == "predict" and trainer.predict_loop.return_predictions:
        return False
    limit = getattr(trainer, f"limit_{split_of(split)}_batches")
    return isinstance(limit, float) and limit == 1  # The int 1 is one batch.


class ResumableLoader:
    """Stands in for a DataLoader over a map-style data set; with `Requeue` it resumes exactly.

    It shards itself over ranks, and seeds Python, NumPy and torch before each example.

    Args:
        dataset: Anything with `__len__` and `__getitem__`.
        batch_size: Examples per device and micro-batch.
        shuffle: Draw a new order for each epoch. Turn it off for evaluation.
        seed: Decides the order and each example's randomness.
        collate_fn: Makes a batch from a list of examples; torch's by default.
        num_workers: Processes that prepare batches. It does not affect the result.

    Raises:
        RelitError: If the data set is empty or not map-style.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        shuffle: bool = True,
        seed: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise RelitError(f"{type(dataset).__name__} is not a map-style data set")
        if len(dataset) == 0:
            raise RelitError("the data set is empty")
        if batch_size < 1:
            raise RelitError(f"batch_size must be at least 1, not {batch_size}")
        self.dataset = dataset
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self.num_workers = num_workers
        self.sampler, self.batch_sampler = _EpochSlot(), None  # Lightning looks at both.
        self._batcher: Batcher = PlainBatcher(dataset, collate_fn or default_collate, seed)
        self._identity: dict[str, Any] = {}
        self._fixed_order: np.ndarray | None = None
        self._trainer: Trainer | None = None
        self._for_training = True

    def __len__(self) -> int:
        return self._layout().batch_count(len(self._batcher))

    def __iter__(self) -> Iterator[Any]:
        # As a generator this runs at the first batch. Lightning makes the iterator earlier,
        # before it has set the epoch or restored the position.
        epoch = self.sampler.epoch if self.shuffle else 0
        start, stop, accumulate = 0, len(self), 1
        trainer = self._trainer
        if self._for_training and trainer is not None and trainer.training:
            epoch, start = trainer.current_epoch, trainer.fit_loop.batch_idx + 1
            stop = int(min(stop, trainer.num_training_batches))
            accumulate = trainer.accumulate_grad_batches
        layout = self._layout(accumulate)
        yield from self._batches(steps(epoch, self._order(epoch), layout, start, stop))

    def _order(self, epoch: int) -> np.ndarray | range:
        if self._fixed_order is not None:
            return self._fixed_order
        size = len(self._batcher)
        return epoch_order(size, self.seed, epoch) if self.shuffle else range(size)

    def _batches(self, steps: Iterator[Step]) -> Iterator[Any]:
        for batches in self._in_workers(self._batcher, steps):
            yield from batches

    def _in_workers(self, batcher: Any, steps: Iterator[Step]) -> Iterator[Any]:
        trainer = self._trainer
        loader: DataLoader[Any] = DataLoader(
            _FaultsAsValues(batcher),  # type: ignore[arg-type]
            sampler=steps,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.num_workers,
            pin_memory=trainer is not None and trainer.strategy.root_device.type == "cuda",
            worker_init_fn=partial(_start_worker, os.getpid()),
            generator=torch.Generator(),  # Otherwise starting draws from the global generator.
        )
        with signals.blocked():
            prepared = iter(loader)
        for result in prepared:
            if isinstance(result, RelitError):
                raise result
            yield result

    def state_dict(self) -> dict[str, Any]:
        """What must stay the same for the trainer's position to mean the same examples."""
        size = len(self._batcher)
        return {"examples": size, "seed": self.seed, "shuffle": self.shuffle, **self._identity}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Nothing to restore: the position comes from the trainer."""

    def _name_examples(self, epoch: int, start: int, stop: int) -> list[str]:
        width = self.batch_size * ranks.world_size()
        return [str(index) for index in self._order(epoch)[start * width : stop * width]]

    def _follow(self, trainer: Trainer | None) -> None:
        self._trainer = trainer

    def _layout(self, accumulate: int = 1) -> StepLayout:
        return StepLayout(self.batch_size, accumulate, ranks.rank(), ranks.world_size())
