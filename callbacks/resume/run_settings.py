"""What makes a run the same run, so that a resume can refuse or report a change."""

import inspect
import os
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from torch.optim import Optimizer

from relit.run import versions
from relit.runtime import devices
from relit.runtime.log import log
from relit.tasks.handshake import FollowsTrainer

from ..freeze import Freeze
from ..schedule import Schedule
from . import lightning_state


def model_settings(module: LightningModule) -> dict[str, Any]:
    free = (*getattr(module, "_free_on_resume", ()), "_instantiator")
    hyperparameters = {name: value for name, value in module.hparams.items() if name not in free}
    adapters: dict[str, Any] = getattr(module, "_settings_of_adapters", dict)()
    if adapters:
        hyperparameters["adapters"] = adapters
    return {"class": type(module).__qualname__, **versions.plain(hyperparameters)}


def requested_seed() -> int | None:
    """The argument of `seed_everything`, if it was called."""
    seed = os.environ.get("PL_GLOBAL_SEED")
    return None if seed is None else int(seed)


def weight_changes(module: LightningModule, saved: dict[str, Any]) -> list[str]:
    def shape(weights: dict[str, Any], name: str) -> Any:
        return tuple(getattr(weights[name], "shape", ())) if name in weights else "absent"

    # A state dict may leave out a frozen base, and the saved one hold parts that have thawed.
    current = {k: v for k, v in module.named_parameters() if k in saved} | module.state_dict()
    if not module.strict_loading or any(map(torch.nn.parameter.is_lazy, current.values())):
        return []
    return [
        f"the weight {name} was {shape(saved, name)} and is now {shape(current, name)}"
        for name in {**saved, **current}
        if shape(saved, name) != shape(current, name)
    ]


def optimizer_settings(trainer: Trainer) -> dict[str, Any]:
    """Read before the saved state is loaded, which would overrule a change without a word."""
    return {str(number): _options(one) for number, one in enumerate(trainer.optimizers)}


def _options(optimizer: Optimizer) -> dict[str, Any]:
    names = [name for name in optimizer.defaults if name not in ("fused", "foreach", "capturable")]
    options = {name: optimizer.defaults[name] for name in names}
    for number, group in enumerate(optimizer.param_groups):
        built = group | {"lr": group.get("initial_lr", group.get("lr"))}  # Before any schedule.
        options[f"group {number}"] = {name: built.get(name) for name in names}
    return {"class": type(optimizer).__qualname__, **versions.plain(options)}


def accumulation(trainer: Trainer) -> int:
    """As configured: what a scheduler makes of it belongs to the position, not the settings."""
    scheduled = lightning_state.schedules_accumulation(trainer)
    return 1 if scheduled else trainer.accumulate_grad_batches


def data_settings(trainer: Trainer) -> dict[str, Any]:
    loader = trainer.train_dataloader
    if not isinstance(loader, FollowsTrainer):
        return {"batches per epoch": trainer.num_training_batches}
    global_batch = loader.batch_size * accumulation(trainer) * trainer.world_size
    settings = loader.state_dict()
    examples = trainer.num_training_batches * loader.batch_size * trainer.world_size
    return settings | {
        "examples per epoch": min(examples, settings["examples"]),
        "global batch": global_batch,
    }


def limits(trainer: Trainer) -> dict[str, int]:
    """-1 is no limit, as in Lightning."""
    epochs = trainer.max_epochs
    if epochs is None:  # Lightning fills this in when the fit starts.
        epochs = 1000 if trainer.max_steps == -1 else -1
    seconds = -1
    for timer in lightning_state.callbacks(trainer):
        if isinstance(timer, Timer) and (left := timer.time_remaining()) is not None:
            seconds = round(left + timer.time_elapsed())
    return {"max_epochs": epochs, "max_steps": trainer.max_steps, "max_time": seconds}


def limits_were_raised(before: dict[str, int], now: dict[str, int]) -> bool:
    return any(old != -1 and not 0 <= now[name] <= old for name, old in before.items())


def conditions(trainer: Trainer) -> dict[str, Any]:
    """Things that may change on a resume, at the price of ending on other bytes."""
    device = trainer.strategy.root_device
    return {
        "the number of ranks": trainer.world_size,
        "accumulate_grad_batches": accumulation(trainer),
        "the number of threads": torch.get_num_threads(),
        "the device": device.type,
        "the card": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "deterministic": _deterministic(),
        "precision": str(trainer.precision),
        "matmul_precision": devices.matmul_precision(device),
        "gradient_clip_val": trainer.gradient_clip_val,
        "the schedule": _callback_options(trainer, Schedule),
        "freezing": _callback_options(trainer, Freeze),
        "torch": str(torch.__version__),
    }


def _deterministic() -> bool | str:
    """The trainer's option of that name, which it keeps only in torch's own switches."""
    enabled = torch.are_deterministic_algorithms_enabled()
    return "warn" if enabled and torch.is_deterministic_algorithms_warn_only_enabled() else enabled


def _callback_options(trainer: Trainer, kind: type) -> str:
    """As one text, because a key that only one side has would not count as a change."""
    found = []
    for callback in lightning_state.callbacks(trainer):
        if isinstance(callback, kind):
            given = getattr(callback, "_options", {}) | vars(callback)
            defaults = inspect.signature(type(callback)).parameters
            options = [
                f"{name}={versions.plain(given[name])}"
                for name in defaults
                if name in given and given[name] != defaults[name].default
            ]
            found.append(f"{type(callback).__name__}({', '.join(options)})")
    return ", ".join(found) or "none"


def warn_of_inexact_loaders(trainer: Trainer) -> None:
    loader = trainer.train_dataloader
    if not isinstance(loader, FollowsTrainer):
        log.warning(
            f"the training {type(loader).__name__} cannot be resumed exactly: after a restart "
            "inside an epoch, some examples repeat and others are skipped. "
            "Use relit.datamodules.ResumableLoader or BaseDataModule"
        )
    interval = trainer.val_check_batch
    within_steps = isinstance(interval, int) and interval % trainer.accumulate_grad_batches
    if trainer.enable_validation and within_steps and interval != trainer.num_training_batches:
        log.warning(
            "val_check_interval is not a multiple of accumulate_grad_batches: a signal during "
            "a validation inside an optimiser step has to wait for both to end"
        )
