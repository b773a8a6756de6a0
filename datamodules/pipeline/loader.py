"""The loader of a DataModule's split, which reports what its workers cut or left out."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from ..loader import ResumableLoader
from .batching import StepBatcher
from .notes import Notes
from .skipped import SkippedRecords


class SplitLoader(ResumableLoader):
    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        batcher: Callable[[], StepBatcher],
        split: str,
        notes: Notes,
        skipped: SkippedRecords,
        **options: Any,
    ) -> None:
        super().__init__(dataset, batch_size, shuffle=split == "train", **options)
        self._new_batcher, self._split, self._notes, self._skipped = batcher, split, notes, skipped

    def _batches(self, steps: Iterator[Any]) -> Iterator[Any]:
        self._notes.start_pass(self._split)
        with closing(self._new_batcher()) as batcher:
            # A step is reported when it is taken, however far the workers have run ahead.
            for batches, report in self._in_workers(batcher, steps):
                self._notes.add(self._split, dict(+report.notes))
                self._skipped.add(self._split, report.bad)
                yield from batches
