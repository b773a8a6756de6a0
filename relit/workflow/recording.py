"""What a start leaves on record: its config with the loggers, and a line in attempts.jsonl."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from relit.callbacks.resume import lightning_state, run_settings
from relit.datamodules import BaseDataModule
from relit.run.directory import RunDirectory
from relit.run.provenance import record_attempt
from relit.run.versions import plain
from relit.runtime.credentials import command_without_credentials, without_credentials
from relit.runtime.log import warning_on_failure

from .saved_config import SavedConfig

_TRAINER_OPTIONS = (
    *("default_root_dir", "max_epochs", "max_steps", "accumulate_grad_batches", "precision"),
    *("gradient_clip_val", "gradient_clip_algorithm", "val_check_interval", "num_nodes"),
    *("check_val_every_n_epoch", "limit_train_batches", "limit_val_batches", "limit_test_batches"),
    "log_every_n_steps",
)


class _Recorder(Callback):
    """It acts once, and in a fit only after `Requeue` has accepted the settings as the run's."""

    def __init__(self, config: dict[str, Any] | None) -> None:
        self._config = config
        self._is_due = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (self._is_due and trainer.is_global_zero) or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        self._is_due = False
        if trainer.state.fn == "fit":
            run = RunDirectory(trainer.default_root_dir)
            record_attempt(run, trainer.global_step, _devices(trainer))
        if self._config is not None:
            for logger in trainer.loggers:
                with warning_on_failure(f"{type(logger).__name__} did not take the config"):
                    logger.log_hyperparams(self._config)
                logger.log_graph(pl_module)
                logger.save()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.on_train_start(trainer, pl_module)

    # A start that has only the export and the scores left to do takes no step.
    on_fit_end = on_test_start = on_train_start


@contextmanager
def recording(
    trainer: Trainer, model: LightningModule, data: Any, settings: dict[str, Any] | None = None
) -> Iterator[None]:
    """Record the trainer's next call. Without a command line's config, it needs `settings`."""
    callbacks = lightning_state.callbacks(trainer)
    saved = next((one for one in callbacks if isinstance(one, SavedConfig)), None)
    given = yaml.safe_load(saved.text) if saved else _config(trainer, model, data, settings or {})
    # Lightning would send a user's own hyperparameters by their bare names, so those stay.
    config = plain(_hyperparameters(data) | _hyperparameters(model) | given)
    config.pop("_class_path", None)
    harmless = without_credentials(config)
    if harmless != config or command_without_credentials(sys.argv) != sys.argv:
        _keep_wandb_from_capturing(trainer)
    is_wanted, trainer.enable_autolog_hparams = trainer.enable_autolog_hparams, False
    callbacks.append(recorder := _Recorder(harmless if is_wanted else None))
    try:
        yield
    finally:
        trainer.enable_autolog_hparams = is_wanted
        lightning_state.callbacks(trainer).remove(recorder)


def _config(
    trainer: Trainer, model: LightningModule, data: Any, settings: dict[str, Any]
) -> dict[str, Any]:
    """What config.yaml would hold, as far as the objects tell. Records in memory are counted."""
    options = _hyperparameters(data, "hparams")
    if isinstance(data, BaseDataModule):
        options |= {one.name: getattr(data, one.name) for one in fields(data)}
        options |= {split: settings["data"][split] for split in ("train", "val", "test")}
        if not isinstance(data.predict, str | Path | None):
            options["predict"] = type(data.predict).__name__
    callbacks = lightning_state.callbacks(trainer)
    return {
        "seed_everything": run_settings.requested_seed(),
        "model": _by_class(model, _hyperparameters(model, "hparams")),
        "data": data and _by_class(data, options),
        "trainer": {name: getattr(trainer, name) for name in _TRAINER_OPTIONS}
        | {
            "devices": trainer.num_devices,
            "strategy": type(trainer.strategy).__name__,
            "callbacks": [_by_class(one, _kept_arguments(one)) for one in callbacks],
        },
    }


def _hyperparameters(owner: Any, kind: str = "hparams_initial") -> dict[str, Any]:
    """None are given by an owner that saved them with `logger=False`."""
    return dict(getattr(owner, kind)) if getattr(owner, "_log_hyperparams", False) else {}


def _by_class(instance: object, arguments: dict[str, Any]) -> dict[str, Any]:
    kind = type(instance)
    return {"class_path": f"{kind.__module__}.{kind.__qualname__}", "init_args": arguments}


def _kept_arguments(callback: Callback) -> dict[str, Any]:
    options = getattr(callback, "_options", None)  # `LRSchedule` keeps some of its own there.
    kept = (options if isinstance(options, dict) else {}) | vars(callback)
    return {
        name: kept[name] for name in inspect.signature(type(callback)).parameters if name in kept
    }


def _keep_wandb_from_capturing(trainer: Trainer) -> None:
    """By itself it would upload the command, and the output, in which messages name sources."""
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            options = lightning_state.wandb_options(logger)
            given = options.get("settings") or {}
            if not isinstance(given, dict):
                given = {name: getattr(given, name) for name in given.model_fields_set}
            options["settings"] = given | {"x_disable_meta": True, "console": "off"}


def _devices(trainer: Trainer) -> dict[str, Any]:
    device = trainer.strategy.root_device
    found: dict[str, Any] = {"device": device.type}
    if device.type == "cuda":
        found |= {"gpu": torch.cuda.get_device_name(device), "cuda": torch.version.cuda}
    ranks = {"ranks": trainer.world_size, "nodes": trainer.num_nodes}
    return found | ranks | {"threads": torch.get_num_threads()}
