"""The work of loader workers: from the indices of one optimiser step to its micro-batches."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import numpy as np

from relit.runtime.errors import RelitError
from relit.runtime.seeds import derive, globals_kept, seed_globals

from .description import Task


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


def task_batch(
    task: Task,
    split: str,
    examples: list[Any],
    seeds: Iterable[int],
    index: list[int],
    filler: bool,
) -> Any:
    """Transform and collate examples. `seeds` has one for each, and is read only as needed."""
    seeds = iter(seeds)
    first = next(seeds)
    if task.transform is not None:  # Making a generator takes longer than reading a short record.
        pairs = zip(examples, map(np.random.default_rng, chain([first], seeds)), strict=True)
        examples = [task.transform(example, rng, split) for example, rng in pairs]
    seed_globals(first)  # A user's collator may draw from the global generators.
    batch = task.collate(examples, split)
    if task.count is None:
        return batch
    if not isinstance(batch, Mapping):
        kind = type(batch).__name__
        raise RelitError(f"{task.name}.collate_examples must return a dict, not a {kind}")
    return {**batch, "index": index, "filler": filler}


def add_step_counts(batches: list[dict[str, Any]], count: Callable[[Any], dict[str, int]]) -> None:
    counts: Counter[str] = Counter()
    for batch in batches:
        batch["counts"] = {name: int(number) for name, number in count(batch).items()}
        # A filler still names every term, so that all ranks reduce the same keys.
        counted = {"examples": len(batch["index"]), **batch["counts"]}
        counts.update({name: 0 if batch["filler"] else n for name, n in counted.items()})
    for batch in batches:
        batch["step_counts"] = dict(counts)


@dataclass
class TaskBatcher:
    """A task's batches, with the fields of `relit.tasks.batches.Batch` that make its loss exact."""

    dataset: Sequence[Any]
    task: Task
    split: str
    seed: int

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, step: tuple[int, list[list[int]]]) -> list[Any]:
        epoch, index_lists = step
        with globals_kept():
            batches = [self._batch(epoch, indices) for indices in index_lists]
        if self.split == "train" and self.task.count is not None:
            add_step_counts(batches, self.task.count)
        return batches

    def _batch(self, epoch: int, indices: list[int]) -> dict[str, Any]:
        filler, indices = not indices, indices or [0]
        seeds = [derive(self.seed, "example", epoch, index) for index in indices]
        examples = [self.dataset[index] for index in indices]
        return task_batch(self.task, self.split, examples, seeds, indices, filler)
