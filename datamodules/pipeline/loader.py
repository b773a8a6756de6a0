"""The loader of a DataModule's split, which reports what its workers cut or left out."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from relit.runtime import ranks
from relit.tasks.handshake import MeetsData

from ..loader import ResumableLoader, may_reorder
from .batching import StepBatcher
from .notes import Notes
from .order import Step
from .skipped import SkippedRecords

# The stored state of a run that began before steps were balanced lacks this key.
_BALANCED = "balanced"


@dataclass
class Balancing:
    """A DataModule's loaders share it, so that what a resume tells one holds for them all."""

    enabled: bool = True


class SplitLoader(ResumableLoader):
    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        batcher: Callable[[], StepBatcher],
        split: str,
        notes: Notes,
        skipped: SkippedRecords,
        balancing: Balancing,
        **options: Any,
    ) -> None:
        super().__init__(dataset, batch_size, shuffle=split == "train", **options)
        self._new_batcher, self._split, self._notes, self._skipped = batcher, split, notes, skipped
        self._balancing = balancing

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({_BALANCED: True} if self._balancing.enabled else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A run deals its steps out as it began to, or it would end on other bytes."""
        self._balancing.enabled = _BALANCED in state

    def _should_balance(self) -> bool:
        """Whether there is time to gain, and no result depends on where an example goes."""
        trainer = self._trainer
        if trainer is None or not self._balancing.enabled:
            return False
        module = trainer.lightning_module
        if not isinstance(module, MeetsData):
            return False
        if self._split != "train":  # Examples that are sorted by length are even already.
            is_uneven = ranks.world_size() > 1 and self._fixed_order is None
            return is_uneven and may_reorder(trainer, self._split)
        # A user's own `training_step` may take a micro-batch's mean, and ignore the step's counts.
        uses_counts = type(module).training_step.__module__.startswith("relit.")
        is_divided = ranks.world_size() * trainer.accumulate_grad_batches > 1
        return uses_counts and is_divided and trainer.training

    def _batches(self, steps: Iterator[Step]) -> Iterator[Any]:
        self._notes.start_pass(self._split)
        with closing(self._new_batcher()) as batcher:
            if self._should_balance():
                batcher.balance()
            # A step is reported when it is taken, however far the workers have run ahead.
            for batches, report in self._in_workers(batcher, steps):
                self._notes.add(self._split, dict(+report.notes))
                self._skipped.add(self._split, report.bad)
                yield from batches
