"""What every learning-rate schedule shares: its length, its checks and setting the rate."""

import math
from abc import ABC, abstractmethod
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from relit.runtime.errors import RelitError
from relit.runtime.log import log


class Schedule(Callback, ABC):
    """Sets each parameter group's rate from the group's peak and `trainer.global_step`.

    No position is saved: a resumed run finds its rate again, and a longer one stretches the curve.
    """

    def __init__(self, warmup_steps: int, warmup_ratio: float, total_steps: int | None) -> None:
        self._require(
            warmup_steps >= 0 and warmup_steps % 1 == 0,
            f"warmup_steps is {warmup_steps}; give a whole number from 0, or use warmup_ratio",
        )
        self._require(0 <= warmup_ratio <= 1, f"warmup_ratio is {warmup_ratio}; give 0 to 1")
        self._require(
            total_steps is None or total_steps >= 1,
            f"total_steps is {total_steps}; give 1 or more, or leave it out for the run's length",
        )
        self.warmup_steps = warmup_steps
        self.warmup_ratio = warmup_ratio
        self.total_steps = total_steps
        # In optimiser steps; known once training starts.
        self._warmup = 0
        self._total = 1

    @abstractmethod
    def _rate(self, step: int, peak: float) -> float:
        """The rate for the update that follows `step` finished ones."""

    def _needs_total(self) -> bool:
        return True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        schedules = [type(each).__name__ for each in callbacks if isinstance(each, Schedule)]
        self._require(
            len(schedules) == 1,
            f"{' and '.join(schedules)} would each set the learning rate; keep one schedule",
        )
        self._require(
            not trainer.lr_scheduler_configs,
            f"{type(pl_module).__name__}.configure_optimizers returns a scheduler of its own; "
            "remove it or this callback",
        )
        self._plan(trainer)
        self._set_rates(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._set_rates(trainer)

    def _plan(self, trainer: Trainer) -> None:
        by_ratio = not self.warmup_steps and self.warmup_ratio > 0
        self._warmup = int(self.warmup_steps)
        if not by_ratio and not self._needs_total():
            return
        total = self.total_steps or self._run_length(trainer)
        if by_ratio:
            # Rounded first, because 0.07 * 100 is a little over 7.
            self._warmup = math.ceil(round(self.warmup_ratio * total, 6))
        if self._warmup >= total:
            log.warning(
                f"{type(self).__name__}: the warm-up of {self._warmup} steps fills all {total} "
                "steps, so the rate never reaches its peak"
            )
        self._total = max(total, self._warmup + 1)

    def _run_length(self, trainer: Trainer) -> int:
        several = len(trainer.optimizers) > 1
        self._require(
            not several or trainer.max_steps > 0,
            "with several optimisers the number of steps is unknown; "
            "set trainer.max_steps or total_steps, counting the steps of all optimisers",
        )
        # Read any earlier than on_train_start, this would discard a resumed loader's position.
        total = trainer.max_steps if several else trainer.estimated_stepping_batches
        self._require(
            0 < total < math.inf,
            "the number of steps is unknown, as the data has no length or the run no end; "
            "set trainer.max_steps or total_steps",
        )
        return int(total)

    def _set_rates(self, trainer: Trainer) -> None:
        for optimizer in trainer.optimizers:
            for group in optimizer.param_groups:
                if "initial_lr" not in group:
                    self._require(
                        group.get("lr") is not None,
                        f"{type(optimizer).__name__} has no learning rate to schedule; give it one",
                    )
                    # Saved with the optimiser, so the peak outlives a restart.
                    group["initial_lr"] = float(group["lr"])
                rate = self._rate(trainer.global_step, float(group["initial_lr"]))
                if isinstance(group["lr"], Tensor):
                    group["lr"].fill_(rate)  # a compiled optimiser holds on to this tensor
                else:
                    group["lr"] = rate

    def _check_floor(self, min_lr: float, peak: float) -> None:
        self._require(
            min_lr <= peak,
            f"min_lr ({min_lr:g}) is above the peak rate ({peak:g}); lower min_lr or raise lr",
        )

    def _require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise RelitError(f"{type(self).__name__}: {problem}")
