"""The work of loader workers: from the indices of one optimiser step to its micro-batches."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from relit.runtime.seeds import derive, globals_kept, seed_globals


class Batcher(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, step: tuple[int, list[list[int]]], /) -> list[Any]:
        """Given the epoch and each micro-batch's indices, return the micro-batches."""


@dataclass
class PlainBatcher:
    """Batches of any map-style data set, whose random augmentations repeat on a resume."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    seed: int

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, step: tuple[int, list[list[int]]]) -> list[Any]:
        epoch, batches = step
        with globals_kept():
            # A foreign module cannot be told to ignore a batch, so an idle rank repeats an example.
            return [
                self.collate([self._example(epoch, index) for index in indices or [0]])
                for indices in batches
            ]

    def _example(self, epoch: int, index: int) -> Any:
        seed_globals(derive(self.seed, "example", epoch, index))
        return self.dataset[index]


class Task(Protocol):
    seed: int

    def _transform(self, example: Any, rng: np.random.Generator, split: str) -> Any: ...

    def _collate(self, examples: list[Any], split: str) -> Any: ...

    def _count(self, batch: Any) -> dict[str, int]: ...


def add_step_counts(batches: list[dict[str, Any]], count: Callable[[Any], dict[str, int]]) -> None:
    counts: Counter[str] = Counter()
    for batch in batches:
        # A filler still names every component, so that all ranks reduce the same keys.
        counted = {"examples": len(batch["index"]), **count(batch)}
        counts.update({name: 0 if batch["filler"] else n for name, n in counted.items()})
    for batch in batches:
        batch["step_counts"] = dict(counts)


@dataclass
class TaskBatcher:
    """A task's batches, with the fields of `relit.tasks.batches.Batch` that make its loss exact."""

    dataset: Sequence[Any]
    task: Task
    split: str

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, step: tuple[int, list[list[int]]]) -> list[Any]:
        epoch, index_lists = step
        with globals_kept():
            batches = [self._batch(epoch, indices) for indices in index_lists]
        if self.split == "train":
            add_step_counts(batches, self.task._count)
        return batches

    def _batch(self, epoch: int, indices: list[int]) -> dict[str, Any]:
        filler, indices = not indices, indices or [0]
        seeds = [derive(self.task.seed, "example", epoch, index) for index in indices]
        examples = [
            self.task._transform(self.dataset[index], np.random.default_rng(seed), self.split)
            for index, seed in zip(indices, seeds, strict=True)
        ]
        seed_globals(seeds[0])  # For a user's collator that draws from the global generators.
        return {**self.task._collate(examples, self.split), "index": indices, "filler": filler}
