"""The named learning-rate schedules of transformers."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from relit.metrics.directions import best_mode
from relit.runtime.log import log
from relit.tasks.named_sets import names_in, require_set_in_monitor

from .schedule import Schedule

_PLATEAU = "reduce_lr_on_plateau"
_PLATEAU_OPTIONS = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown")
_PLATEAU_STATE = ("best", "num_bad_epochs", "cooldown_counter")
_OPTIONS = {
    "linear": (),
    "cosine": ("num_cycles",),
    "cosine_with_restarts": ("num_cycles",),
    "polynomial": ("min_lr", "power"),
    "constant": (),
    "constant_with_warmup": (),
    "inverse_sqrt": ("timescale",),
    _PLATEAU: ("min_lr", "monitor", *_PLATEAU_OPTIONS),
}
_ENDLESS = ("constant", "constant_with_warmup", "inverse_sqrt", _PLATEAU)

_Range = tuple[str, Callable[[Any], bool]]
_POSITIVE: _Range = ("more than 0", lambda value: 0 < value < math.inf)
_NOT_NEGATIVE: _Range = ("0 or more", lambda value: 0 <= value < math.inf)
_RANGES: dict[str, _Range] = {
    **dict.fromkeys(("num_cycles", "power", "timescale"), _POSITIVE),
    **dict.fromkeys(("min_lr", "patience", "threshold", "cooldown"), _NOT_NEGATIVE),
    "factor": ("a number between 0 and 1", lambda value: 0 < value < 1),
    "monitor": ("a metric's name", bool),
    "mode": ("min or max", lambda value: value in ("min", "max")),
    "threshold_mode": ("rel or abs", lambda value: value in ("rel", "abs")),
}


class LRSchedule(Schedule):
    """One of transformers' named schedules, peaking at the optimiser's rate.

    Steps are optimiser steps. An option that the named schedule does not use is an error.

    Args:
        name: linear, cosine, cosine_with_restarts, polynomial, constant, constant_with_warmup,
            inverse_sqrt or reduce_lr_on_plateau.
        warmup_steps: The length of the linear warm-up from 0.
        warmup_ratio: The warm-up as a share of all steps, rounded up; used if `warmup_steps` is 0.
        total_steps: The length of the schedule, warm-up included. By default, that of the run.
        num_cycles: Periods of cosine (default 0.5), or falls of cosine_with_restarts (1).
        power: The exponent of polynomial (1).
        min_lr: The last rate of polynomial (1e-7), or the floor of reduce_lr_on_plateau (0).
        timescale: The steps over which inverse_sqrt decays (the warm-up, else 10,000).
        monitor: The validation metric that reduce_lr_on_plateau watches (eval_loss).
        mode: Whether the metric is best at its min or its max. relit knows its own; else min.
        factor: What a plateau multiplies the rate by (0.1).
        patience: How many validations without improvement are not yet a plateau (10).
        threshold: The smallest change that is an improvement (1e-4).
        threshold_mode: Whether that change is relative (the default) or absolute.
        cooldown: How many validations are not counted after a reduction (0).

    Raises:
        RelitError: If the name is unknown, or the schedule needs the run's length and there is
            none.
    """

    def __init__(
        self,
        name: str = "linear",
        warmup_steps: int = 0,
        warmup_ratio: float = 0.0,
        total_steps: int | None = None,
        *,
        num_cycles: float | None = None,
        power: float | None = None,
        min_lr: float | None = None,
        timescale: int | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        factor: float | None = None,
        patience: int | None = None,
        threshold: float | None = None,
        threshold_mode: Literal["rel", "abs"] | None = None,
        cooldown: int | None = None,
    ) -> None:
        super().__init__(warmup_steps, warmup_ratio, total_steps)
        options = {
            "num_cycles": num_cycles,
            "power": power,
            "min_lr": min_lr,
            "timescale": timescale,
            "monitor": monitor,
            "mode": mode,
            "factor": factor,
            "patience": patience,
            "threshold": threshold,
            "threshold_mode": threshold_mode,
            "cooldown": cooldown,
        }
        self.name = name
        self.monitor = monitor or "eval_loss"
        self.min_lr = min_lr if min_lr is not None else 1e-7 if name == "polynomial" else 0.0
        self._options: dict[str, Any] = {k: v for k, v in options.items() if v is not None}
        self._check_options()
        self.mode = mode or best_mode(self.monitor) or "min"
        if name == _PLATEAU:
            self._options["mode"] = self.mode
        self._curves: dict[float, Callable[[int], float]] = {}  # by peak
        self._judged_step: int  # the step of the last validation that the plateau counted
        self._forget_plateaus()

    def _check_options(self) -> None:
        self._require(
            self.name in _OPTIONS,
            f"there is no schedule named {self.name!r}; use one of {', '.join(_OPTIONS)}",
        )
        self._require(
            self.name != "constant" or not (self.warmup_steps or self.warmup_ratio),
            "constant has no warm-up; use constant_with_warmup",
        )
        for option, value in self._options.items():
            users = [name for name, options in _OPTIONS.items() if option in options]
            if option == "min_lr":
                users.append("the MinLRCosine callback")
            self._require(
                option in _OPTIONS[self.name],
                f"{self.name} does not use {option}; remove it, or use {' or '.join(users)}",
            )
            allowed, is_allowed = _RANGES[option]
            self._require(is_allowed(value), f"{option} is {value!r}; give {allowed}")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A checkpoint's state is loaded after this.
        if stage == TrainerFn.FITTING and trainer.global_step == 0:
            self._forget_plateaus()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._require(
            self.name != _PLATEAU or trainer.enable_validation,
            f"{_PLATEAU} follows {self.monitor}, but the run has no validation; add some",
        )
        if self.name == _PLATEAU:
            require_set_in_monitor(self, self.monitor, names_in(trainer.datamodule, "val"))  # type: ignore[attr-defined]
        self._curves.clear()
        super().on_train_start(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        in_training = trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking
        # The same weights count once, though a resume may validate them again.
        if self.name != _PLATEAU or not in_training or trainer.global_step == self._judged_step:
            return
        metrics = trainer.callback_metrics
        self._require(
            self.monitor in metrics,
            f"{self.monitor!r} is not logged; set monitor to one of: {', '.join(sorted(metrics))}",
        )
        before = self._scale["lr"]
        # A metric that is not synchronised would give each rank its own rate.
        self._plateau.step(trainer.strategy.broadcast(float(metrics[self.monitor])))
        self._judged_step = trainer.global_step
        self._set_rates(trainer)
        if self._scale["lr"] < before:
            rate = float(trainer.optimizers[0].param_groups[0]["lr"])
            log.info(f"LRSchedule: {self.monitor} has stopped improving; the rate is now {rate:g}")

    @property
    def state_key(self) -> str:
        return self._generate_state_key(name=self.name)

    def state_dict(self) -> dict[str, Any]:
        if self.name != _PLATEAU:
            return {}
        state = {key: getattr(self._plateau, key) for key in _PLATEAU_STATE}
        return state | {
            "watched": [self.monitor, self._plateau.mode],
            "scale": self._scale["lr"],
            "judged_step": self._judged_step,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The best value of another metric says nothing about this one.
        if state_dict["watched"] == [self.monitor, self._plateau.mode]:
            self._plateau.load_state_dict({key: state_dict[key] for key in _PLATEAU_STATE})
        self._scale["lr"] = state_dict["scale"]
        self._judged_step = state_dict["judged_step"]

    def _forget_plateaus(self) -> None:
        # torch's scheduler lowers a stand-in rate of 1, which then scales every group's peak.
        options = {key: self._options[key] for key in _PLATEAU_OPTIONS if key in self._options}
        self._plateau = ReduceLROnPlateau(_stand_in_optimizer(1.0), eps=0, **options)
        self._scale = self._plateau.optimizer.param_groups[0]
        self._judged_step = -1

    def _needs_total(self) -> bool:
        return self.name not in _ENDLESS

    def _rate(self, step: int, peak: float) -> float:
        self._check_floor(self.min_lr, peak)
        if self._needs_total():
            step = min(step, self._total)  # or the cosine would climb back
        if peak not in self._curves:
            self._curves[peak] = self._curve(peak)
        top = max(self.min_lr, peak * self._scale["lr"]) if self.name == _PLATEAU else peak
        return top * self._curves[peak](step)

    def _curve(self, peak: float) -> Callable[[int], float]:
        """From a step to its share of the peak."""
        from transformers import get_scheduler  # slow to import

        name, options = self.name, dict(self._options)
        if name == _PLATEAU or (name == "polynomial" and self.min_lr == peak):
            name, options = "constant_with_warmup", {}
        elif "min_lr" in options:
            options["lr_end"] = options.pop("min_lr")
        optimizer = _stand_in_optimizer(peak)
        return get_scheduler(name, optimizer, self._warmup, self._total, options).lr_lambdas[0]


def _stand_in_optimizer(lr: float) -> torch.optim.Optimizer:
    return torch.optim.SGD([torch.zeros(())], lr=lr)
