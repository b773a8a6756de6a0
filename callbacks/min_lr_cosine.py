"""Cosine decay to a floor."""

import math

from .schedule import Schedule


class MinLRCosine(Schedule):
    """Warms up linearly from 0 to the optimiser's rate, then follows a cosine down to `min_lr`.

    Steps are optimiser steps. Past `total_steps` the rate stays where the curve ended.

    Args:
        warmup_steps: The length of the warm-up.
        warmup_ratio: The warm-up as a share of all steps, rounded up; used if `warmup_steps` is 0.
        min_lr: The floor, the same for every parameter group.
        num_cycles: Cosine periods after the warm-up. 0.5 falls once from the peak to the floor.
        total_steps: The length of the schedule, warm-up included. By default, that of the run.

    Raises:
        RelitError: If `min_lr` is above the optimiser's rate, or the run's length is unknown.
    """

    def __init__(
        self,
        warmup_steps: int = 0,
        warmup_ratio: float = 0.0,
        min_lr: float = 0.0,
        num_cycles: float = 0.5,
        total_steps: int | None = None,
    ) -> None:
        super().__init__(warmup_steps, warmup_ratio, total_steps)
        self._require(min_lr >= 0, f"min_lr is {min_lr}; give 0 or more")
        self._require(0 < num_cycles < math.inf, f"num_cycles is {num_cycles}; give more than 0")
        self.min_lr = min_lr
        self.num_cycles = num_cycles

    def _rate(self, step: int, peak: float) -> float:
        self._check_floor(self.min_lr, peak)
        if step < self._warmup:
            return peak * step / self._warmup
        progress = min(1.0, (step - self._warmup) / (self._total - self._warmup))
        height = (1 + math.cos(2 * math.pi * self.num_cycles * progress)) / 2
        return self.min_lr + (peak - self.min_lr) * height
