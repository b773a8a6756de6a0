"""A fit that stops before its first step, to meet every refusal and write nothing into the run."""

import math
import os
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from relit.callbacks import Requeue
from relit.callbacks.resume import best_checkpoints, lightning_state, run_settings
from relit.callbacks.resume.resumption import refuse_other_start
from relit.datamodules import BaseDataModule, TaskDataModule
from relit.lit_modules.base import BaseModule
from relit.lit_modules.core.losses import check_terms
from relit.models.generation import evaluating
from relit.run import checkpoints, revisions, starting_over, versions
from relit.run.directory import RunDirectory
from relit.run.weights import newest_checkpoint
from relit.runtime.errors import RelitError
from relit.tasks.handshake import FollowsTrainer

from ..description import describe
from ..evaluation_sets import refuse_unfit_for_sets
from ..finished import is_finished
from ..fitting import refuse_foreign_outputs, require_monitor
from ..limits import checking_limits, refuse_long_interval


@dataclass(frozen=True)
class Outlook:
    """What `fit` would do. A count of steps is infinite where nothing bounds it."""

    steps_per_epoch: float
    steps: float
    global_batch: int | None
    resumes_at: int | None
    finished: bool


class _Ready(Exception):
    """The fit has come as far as its first batch."""


class _StopWhenReady(Callback):
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Schedules change the optimiser's rates when training starts.
        self.optimizer = run_settings.optimizer_settings(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        raise _Ready


def rehearse(
    trainer: Trainer,
    model: LightningModule,
    data: Any,
    run: RunDirectory,
    *,
    ranks: int,
    load_best: bool,
    start_over: bool,
    ckpt_path: str | None,
) -> Outlook:
    """`trainer` has one CPU device and a scratch folder, and stands in for `ranks` devices."""
    require_monitor(trainer, load_best)
    _refuse_unusable(run)
    is_relits = isinstance(data, BaseDataModule)
    if is_relits:
        data.batch_size *= ranks  # One rank then takes the steps that all would.
    unshared = 1 if is_relits else ranks
    resumed, finished = ckpt_path, False
    if start_over and starting_over.is_due(run):
        inputs = {"ckpt_path": ckpt_path, "pretrained": model.hparams.get("pretrained")}
        starting_over.refuse_to_move(run, inputs)
    elif finished := _check_folder(trainer, model, data, run, load_best, unshared):
        resumed = None
    elif newest := newest_checkpoint(run):
        started_from = checkpoints.read_outline(newest)[checkpoints.RESUME_KEY]["started_from"]
        refuse_other_start(run, newest, started_from, ckpt_path)
        resumed = str(newest)

    stop, callbacks = _StopWhenReady(), lightning_state.callbacks(trainer)
    savers = [one for one in callbacks if isinstance(one, Requeue | Checkpoint)]
    callbacks[:] = [*(one for one in callbacks if one not in savers), stop]
    try:
        with checking_limits(trainer):
            trainer.fit(model, datamodule=data)
    except _Ready:
        pass
    else:
        raise RelitError(
            "nothing would be trained; see max_epochs, max_steps and limit_train_batches"
        )
    lightning_state.callbacks(trainer).extend(savers)
    best_checkpoints.refuse_wrong_modes(trainer)
    refuse_unfit_for_sets(trainer, model, data)
    _check_own_terms(model, data)

    loader, accumulate = trainer.train_dataloader, trainer.accumulate_grad_batches
    if math.isfinite(trainer.num_training_batches):  # Each rank has a share of a user's loader.
        refuse_long_interval(trainer, math.ceil(trainer.num_training_batches / unshared))
    settings = {"optimizer": stop.optimizer}
    if unshared == 1:
        settings["data"] = run_settings.data_settings(trainer)
    per_epoch = trainer.num_training_batches / unshared / accumulate
    per_epoch = math.ceil(per_epoch) if math.isfinite(per_epoch) else per_epoch
    limits = {k: math.inf if v == -1 else v for k, v in run_settings.limits(trainer).items()}
    size = getattr(loader, "batch_size", None)
    return Outlook(
        per_epoch,
        min(limits["max_steps"], per_epoch * limits["max_epochs"]),
        size and size * unshared * accumulate,
        None if resumed is None else _compare_with_checkpoint(resumed, run, trainer, settings),
        finished,
    )


def _refuse_unusable(run: RunDirectory) -> None:
    """`fit` finds these faults by taking the lock, which would leave a file."""
    nearest = next(p for p in (run.root, *run.root.absolute().parents) if os.path.lexists(p))
    remedy = "choose another trainer.default_root_dir"
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise RelitError(f"cannot write {run.root}: {nearest} is not a writable folder; {remedy}")
    if (owner := run.owner()) is not None:
        raise RelitError(f"{run.root} is in use by a live job ({owner}); wait for it, or {remedy}")


def _check_folder(
    trainer: Trainer, model: Any, data: Any, run: RunDirectory, load_best: bool, unshared: int
) -> bool:
    """Refuse a folder that holds someone's files or another run. True if the run is finished."""
    run.refuse_foreign_run()
    # The stand-in's device and precision say nothing about the job's.
    description = describe(trainer, model, data, load_best)
    description["conditions"] = {}
    if unshared > 1:
        description["batches"] = {}
    if is_finished(run, description, model, data):
        return True
    refuse_foreign_outputs(trainer, model, data, run)
    run.refuse_foreign(run.config, *([run.metrics] if trainer.loggers else []))
    return False


def _compare_with_checkpoint(
    path: str, run: RunDirectory, trainer: Trainer, settings: dict[str, Any]
) -> int:
    """Refuse what a resume would. Returns the checkpoint's step."""
    model, checkpoint = trainer.lightning_module, checkpoints.read_outline(path)
    # A `ckpt_path` may be Lightning's own, which has no settings to compare.
    saved = checkpoint.get(checkpoints.RESUME_KEY, {}).get("settings", {})
    revisions.compare(run, revisions.used_by(model, trainer.datamodule))  # type: ignore[attr-defined]
    if saved and isinstance(trainer.train_dataloader, FollowsTrainer):
        trainer.train_dataloader.load_state_dict(saved.get("data", {}))
    now = {
        "seed_everything": run_settings.requested_seed(),
        "model": run_settings.model_settings(model),
    }
    versions.refuse_changes(versions.differences(saved, now | settings), run.root)
    if isinstance(model, BaseModule):  # relit's hook compares classes, vocabulary and frozen base.
        BaseModule.on_load_checkpoint(model, checkpoint)
    versions.refuse_changes(run_settings.weight_changes(model, checkpoint["state_dict"]), run.root)
    return checkpoint["global_step"]


def _check_own_terms(model: Any, data: Any) -> None:
    """A user's own task may count other targets than it sums, which only a batch can show."""
    if not (isinstance(model, BaseModule) and isinstance(data, TaskDataModule)):
        return
    hooks = (type(model).loss_terms, type(data).count_targets)
    has_own_step = type(model).training_step is not BaseModule.training_step
    if has_own_step or all(hook.__module__.startswith("relit.") for hook in hooks):
        return
    data.batch_size, data.num_workers = 2, 0
    batches: Any = iter(data.train_dataloader())
    with closing(batches), torch.no_grad(), evaluating(model):
        batch = next(batches)
        terms = model.loss_terms(batch)
    check_terms(type(model).__qualname__, terms, model.term_weights, batch.get("counts"), True)
