"""The work of loader workers: from the positions of one optimiser step to its micro-batches."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from relit.runtime.errors import RelitError
from relit.runtime.seeds import derive, globals_kept, seed_globals

from ..sources.faults import BadRecord, blamed_on
from .costs import example_costs
from .description import Task
from .order import Step
from .policy import Policy
from .skipped import LOADED, Met

_SEARCHED_AT_ONCE = 4


class Batcher(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, step: Step, /) -> list[Any]:
        """This rank's micro-batches."""


@dataclass
class PlainBatcher:
    """Batches of any map-style data set, whose random augmentations repeat on a resume."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    seed: int

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, step: Step) -> list[Any]:
        with globals_kept():
            # A foreign module cannot be told to ignore a batch, so an idle rank repeats an example.
            return [
                self.collate([self._example(step.epoch, index) for index in indices or [0]])
                for indices in step.micro_batches()
            ]

    def _example(self, epoch: int, index: int) -> Any:
        seed_globals(derive(self.seed, "example", epoch, index))
        return self.dataset[index]


class Example(NamedTuple):
    # This is a loaded example's index, or the position of a streamed one's record.
    position: int
    # A streamed record may give several examples.
    number: int
    origin: str
    value: Any


@dataclass
class Report:
    """What was cut or left out to make a step's batches."""

    notes: Counter[str] = field(default_factory=Counter)
    bad: list[Met] = field(default_factory=list)


class StepBatcher:
    """A task's batches, with the fields of `relit.tasks.batches.Batch` that make its loss exact.

    A bad record keeps its position and gives no example, so skipping it moves no other.
    """

    def __init__(
        self, size: int, task: Task, split: str, seed: int, policy: Policy, label: str
    ) -> None:
        self._size, self._task, self._split, self._seed = size, task, split, seed
        self._policy, self._label = policy, label

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, step: Step) -> tuple[list[Any], Report]:
        report = Report()
        with globals_kept():
            batches = [self._batch(step.epoch, positions, report) for positions in self._deal(step)]
        if self._split == "train" and self._task.count is not None:
            add_step_counts(batches, self._task.count)
        return batches, report

    def close(self) -> None:
        pass

    def sound_examples(self, epoch: int, positions: list[int], report: Report) -> list[Example]:
        """The examples at these positions, transformed, without the bad ones."""
        examples, transform = self._examples(epoch, positions, report), self._task.transform
        if transform is None:  # Making a generator takes longer than reading a short record.
            return examples
        sound = []
        for example in examples:
            rng = np.random.default_rng(self._seed_of(epoch, example))
            try:
                sound.append(example._replace(value=transform(example.value, rng, self._split)))
            except RelitError as error:
                self._leave_out(epoch, example.position, blamed_on(example.origin, error), report)
        return sound

    def _batch(self, epoch: int, positions: list[int], report: Report) -> Any:
        examples = self.sound_examples(epoch, positions, report)
        filler = not examples
        batch = self._collate(epoch, examples := examples or [self._filler(epoch, positions)])
        if self._task.count is None:
            return batch
        if not isinstance(batch, Mapping):
            kind = type(batch).__name__
            raise RelitError(f"{self._task.name}.collate_examples must return a dict, not a {kind}")
        return {**batch, "index": [example.position for example in examples], "filler": filler}

    def _collate(self, epoch: int, examples: list[Example]) -> Any:
        seed_globals(self._seed_of(epoch, examples[0]))  # A user's collator may draw from them.
        return self._task.collate([example.value for example in examples], self._split)

    def _seed_of(self, epoch: int, example: Example) -> int:
        # A record's first example has the seed that it would have without streaming.
        suffix = (example.number,) if example.number else ()
        return derive(self._seed, "example", epoch, example.position, *suffix)

    def _leave_out(self, epoch: int, position: int, record: BadRecord, report: Report) -> None:
        self._policy.admit(record)
        met = self._met(epoch, position, record)
        if not (report.bad and report.bad[-1].slot == met.slot):  # Its other examples may fail too.
            report.bad.append(met)

    def _first_sound(self, epoch: int, positions: Iterable[int]) -> Example:
        positions, report, searched = iter(positions), Report(), 0
        while some := list(islice(positions, _SEARCHED_AT_ONCE if searched else 1)):
            if examples := self.sound_examples(epoch, some, report):
                return examples[0]
            searched += len(some)
            if report.bad:
                bad = report.bad[0].record
                self._policy.refuse_early(self._label, len(report.bad), searched, bad)
        if report.bad:
            bad = report.bad[0].record
            self._policy.refuse_mostly_bad(self._label, len(report.bad), searched, bad)
        raise RelitError(f"{self._label} gives no examples")

    # A loaded split and a stream each define these five.

    def balance(self) -> None:
        """Deal each step out by cost from now on. Call it before workers copy the batcher."""
        raise NotImplementedError

    def _deal(self, step: Step) -> list[list[int]]:
        """The positions in each of this rank's micro-batches."""
        raise NotImplementedError

    def _examples(self, epoch: int, positions: list[int], report: Report) -> list[Example]:
        raise NotImplementedError

    def _met(self, epoch: int, position: int, record: BadRecord) -> Met:
        raise NotImplementedError

    def _filler(self, epoch: int, positions: list[int]) -> Example:
        """An example for a micro-batch that has none, and then has the weight zero."""
        raise NotImplementedError


class LoadedBatcher(StepBatcher):
    """For a foreign module it seeds and collates as `PlainBatcher` does."""

    def __init__(
        self, dataset: Sequence[Any], task: Task, split: str, seed: int, policy: Policy, label: str
    ) -> None:
        super().__init__(len(dataset), task, split, seed, policy, label)
        self._dataset = dataset
        self._costs: np.ndarray | None = None

    def balance(self) -> None:
        if self._task.count is not None:
            self._costs = example_costs(self._dataset)

    def _deal(self, step: Step) -> list[list[int]]:
        return step.micro_batches(None if self._costs is None else self._costs[step.positions])

    def _examples(self, epoch: int, positions: list[int], report: Report) -> list[Example]:
        examples = []
        rows: Any = self._dataset
        if positions and self._task.parse is not None and hasattr(rows, "__getitems__"):
            # The cache's Arrow table gives a batch several times faster than its rows one by one.
            rows = dict(zip(positions, rows.__getitems__(positions), strict=True))
        for index in positions:
            origin = f"{self._label}, example {index + 1}"
            if self._task.count is None:
                seed_globals(derive(self._seed, "example", epoch, index))
            try:
                value = rows[index]
            except RelitError as error:
                self._leave_out(epoch, index, blamed_on(origin, error), report)
                continue
            if self._task.parse is not None:
                origin = value.get("origin") or origin
            examples.append(Example(index, 0, origin, value))
        return examples

    def _collate(self, epoch: int, examples: list[Example]) -> Any:
        if self._task.count is None:
            return self._task.collate([example.value for example in examples], self._split)
        return super()._collate(epoch, examples)

    def _met(self, epoch: int, position: int, record: BadRecord) -> Met:
        return Met(record, (0, LOADED, position), self._label, len(self))

    def _filler(self, epoch: int, positions: list[int]) -> Example:
        return self._first_sound(epoch, range(len(self)))


def add_step_counts(batches: list[dict[str, Any]], count: Callable[[Any], dict[str, int]]) -> None:
    counts: Counter[str] = Counter()
    for batch in batches:
        batch["counts"] = {name: int(number) for name, number in count(batch).items()}
        # A filler still names every term, so that all ranks reduce the same keys.
        counted = {"examples": len(batch["index"]), **batch["counts"]}
        counts.update({name: 0 if batch["filler"] else n for name, n in counted.items()})
    for batch in batches:
        batch["step_counts"] = dict(counts)
