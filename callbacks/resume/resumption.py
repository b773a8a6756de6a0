"""One fit's resume state: choosing a checkpoint, checking it, returning to it, saving the next."""

import math
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer

from relit.run import checkpoints, revisions, versions
from relit.run.checkpoints import RESUME_KEY
from relit.run.directory import RunDirectory
from relit.runtime import atomic, ranks
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.tasks.handshake import FollowsTrainer

from . import (
    best_checkpoints,
    checkpoint_files,
    lightning_patches,
    lightning_state,
    run_settings,
    weight_swaps,
)
from .divergence import Divergence
from .lightning_state import Phase
from .pending_gradients import PendingGradients
from .saves import Saves
from .trainer_setup import metrics_logger


def refuse_other_start(
    run: RunDirectory, newest: Path, started_from: str | None, given: str | None
) -> None:
    """A run that has a checkpoint of its own takes only the `ckpt_path` that it began with."""
    if given not in (None, started_from) and Path(given).resolve() != newest.resolve():
        raise RelitError(
            f"{run.root} resumes from its own {newest.name}, not from {given}; "
            "leave out ckpt_path, choose another trainer.default_root_dir, or add --start_over"
        )


class Resumption:
    def __init__(self, trainer: Trainer, run: RunDirectory) -> None:
        self._trainer = trainer
        self._run = run
        self._loaded: dict[str, Any] | None = None
        self._pending: dict[str, Any] | None = None
        self._settings: dict[str, Any] = {"seed_everything": run_settings.requested_seed()}
        self._started_from: str | None = None
        self._clock_start: float | None = None
        self._earlier_seconds = 0.0
        self.seed: int = ranks.gathered(torch.initial_seed())[0]
        self.restarts = 0
        self._is_own_checkpoint = False
        self._weights_before_validation = torch.zeros(0)
        self._superseded = best_checkpoints.SupersededFiles(trainer)
        self._patches = ExitStack()
        self.saves = Saves(trainer, run.checkpoints)
        self._divergence = Divergence(run, self.saves.finish)
        callbacks = lightning_state.callbacks(trainer)
        requeue, *others = (one for one in callbacks if not isinstance(one, Divergence))
        callbacks[:] = [requeue, self._divergence, *others]

    @property
    def seconds(self) -> float:
        """Time in the training loop, over all restarts."""
        now = 0.0 if self._clock_start is None else time.monotonic() - self._clock_start
        return self._earlier_seconds + now

    def choose(self, given: str | None) -> Path | None:
        """The run's own newest checkpoint wins, or a requeued job would start over from `given`."""
        trainer, folder = self._trainer, self._run.checkpoints
        self._settings["model"] = run_settings.model_settings(trainer.lightning_module)
        newest = checkpoint_files.newest_whole(folder)
        if newest is None:
            self._started_from = given
            return None if given is None else Path(given)
        checkpoint = checkpoints.read_outline(newest)
        self._is_own_checkpoint = True
        self._started_from = checkpoint[RESUME_KEY]["started_from"]
        refuse_other_start(self._run, newest, self._started_from, given)
        revisions.compare(self._run, self._revisions())
        # Here, because Lightning loads the weights before it calls any callback.
        changes = versions.differences(checkpoint[RESUME_KEY]["settings"], self._settings)
        weights = run_settings.weight_changes(trainer.lightning_module, checkpoint["state_dict"])
        versions.refuse_changes(changes or weights, self._run.root)
        return newest

    def load(self, checkpoint: dict[str, Any]) -> None:
        versions.check_format(checkpoint, "the checkpoint")
        self._loaded = loaded = checkpoint.get(RESUME_KEY)
        if loaded is not None:
            self.seed, self.restarts = loaded["seed"], loaded["restarts"] + 1
            self._earlier_seconds = loaded["seconds"]
            if "divergence" in loaded:
                self._divergence.restore(loaded["divergence"])
            if self._is_own_checkpoint:
                folders = best_checkpoints.follow_move(self._trainer, checkpoint)
                self._superseded.restore(loaded.get("superseded", []), folders)
            if run_settings.limits_were_raised(
                loaded["limits"], run_settings.limits(self._trainer)
            ):
                loaded["loop"]["should_stop"] = False
            # Lightning's own sharding strategies load only after `on_fit_start`.
            if self._trainer.strategy.restore_checkpoint_after_setup:
                self._prepare_to_resume(loaded)

    def _prepare_to_resume(self, loaded: dict[str, Any]) -> None:
        self._refuse_changes()
        lightning_state.before_fit(self._trainer, loaded["loop"])

    def on_fit_start(self) -> None:
        trainer = self._trainer
        self._settings["optimizer"] = run_settings.optimizer_settings(trainer)
        if self._loaded is not None:
            self._prepare_to_resume(self._loaded)
        self._gradients = PendingGradients(trainer)
        self._patches.callback(self._gradients.close)
        self._patches.enter_context(
            lightning_patches.wrapping(
                trainer.strategy, "remove_checkpoint", self._superseded.remove
            )
        )
        named = self._superseded.hold()
        if self._divergence.streak_start is None:
            self._superseded.release(named)

    def on_train_start(self) -> None:
        trainer, loaded = self._trainer, self._loaded
        if isinstance(trainer.train_dataloader, FollowsTrainer):
            trainer.train_dataloader._follow(trainer)
        run_settings.warn_of_inexact_loaders(trainer)
        self._settings["data"] = run_settings.data_settings(trainer)
        if self._started_from is not None and not self._is_own_checkpoint:
            log.info(f"starting from {self._started_from}")
        if loaded is not None:
            if isinstance(trainer.train_dataloader, FollowsTrainer):
                # Lightning does not always call it, and a stream can name the shard that changed.
                trainer.train_dataloader.load_state_dict(loaded["settings"].get("data", {}))
            self._refuse_changes()
            log.info(f"resuming at step {trainer.global_step:,}, restart {self.restarts}")
            if changes := versions.differences(
                loaded["conditions"], run_settings.conditions(trainer)
            ):
                log.warning(f"{'; '.join(changes)}, so an unbroken run would end on other bytes")
            lightning_state.restore(trainer, loaded["loop"])
            self._gradients.restore(loaded.get("gradients", []))
        if trainer.is_global_zero:
            revisions.record(self._run, self._revisions())
            self._run.all_results.unlink(missing_ok=True)  # A longer run is not finished.
        if logger := metrics_logger(trainer):
            logger.rewind(loaded and loaded["metrics"])
        self._clock_start = time.monotonic()
        self._write_progress(trainer.global_step, self.seconds)

    def mark(self, phase: Phase) -> dict[str, Any]:
        """The present position, to be saved now or, for a validation, when a signal comes."""
        trainer, logger = self._trainer, metrics_logger(self._trainer)
        self._settings["data"] = run_settings.data_settings(trainer)
        if phase == "validation":
            self._weights_before_validation = weight_swaps.fingerprint(trainer.lightning_module)
        return {
            "divergence": self._divergence.state(),
            "loop": lightning_state.capture(trainer, phase) | {"step": trainer.global_step},
            "metrics": logger.position() if logger and logger.recording else None,
            "conditions": run_settings.conditions(trainer),
        }

    def save(self, mark: dict[str, Any], keep: int, in_background: bool) -> Path | None:
        """None if the run could not return to this point, so that the save has to wait."""
        if self._gradients.are_accumulating():
            return None
        if mark["loop"]["phase"] != "validation":
            return self._write(mark, keep, in_background)
        with weight_swaps.training_weights(self._trainer, self._weights_before_validation) as ready:
            return self._write(mark, keep, in_background) if ready else None

    def _write(
        self, mark: dict[str, Any], keep: int, in_background: bool = False, ended: bool = False
    ) -> Path:
        trainer = self._trainer
        self.saves.finish()
        self._pending = mark | {
            "ended": ended,
            "gradients": self._gradients.state(),
            "superseded": self._superseded.state(),
            "settings": self._settings,
            "limits": run_settings.limits(trainer),
            "started_from": self._started_from,
            "seed": self.seed,
            "restarts": self.restarts,
            "seconds": self.seconds,
        }
        # Training may have moved on by the time that the checkpoint exists.
        step, seconds, named = trainer.global_step, self.seconds, self._superseded.hold()
        streak_start = self._divergence.streak_start
        prune = partial(checkpoint_files.prune, self._run.checkpoints, keep, streak_start)

        def record() -> None:
            if streak_start is None:  # Otherwise an earlier checkpoint may still be gone back to.
                self._superseded.release(named)
            self._write_progress(step, seconds)

        try:
            return self.saves.save(record, prune, in_background)
        finally:
            self._pending = None

    def _write_progress(self, step: int, seconds: float) -> None:
        """For `relit status`, which would need torch to read a checkpoint."""
        trainer = self._trainer
        if trainer.is_global_zero:
            total = trainer.estimated_stepping_batches
            progress = {
                "saved_step": step,
                "total_steps": total if 0 < total < math.inf else None,
                "restarts": self.restarts,
                "seconds": seconds,
            }
            versions.stamp(progress)
            atomic.write_json(self._run.progress, progress)

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        """Complete a checkpoint that `save` asked for; other callbacks' are left alone."""
        if self._pending is None:
            return
        checkpoint[RESUME_KEY] = self._pending
        if self._pending["ended"] and self._pending["loop"]["phase"] == "step":
            lightning_state.reopen_epoch(checkpoint)

    def on_fit_end(self, keep: int) -> None:
        trainer = self._trainer
        if self._clock_start is not None:
            self._earlier_seconds, self._clock_start = self.seconds, None
            self._write(self.mark("epoch" if trainer.is_last_batch else "step"), keep, ended=True)
        elif self._loaded is not None:  # Nothing was left to train, so the data is still unchecked.
            self._settings["data"] = run_settings.data_settings(trainer)
            self._refuse_changes()
        weight_swaps.drop_averages(trainer)

    def close(self, may_wait: bool) -> None:
        with self._patches:
            self.saves.close(may_wait)

    def _revisions(self) -> revisions.Commits:
        return revisions.used_by(self._trainer.lightning_module, self._trainer.datamodule)  # type: ignore[attr-defined]

    def _refuse_changes(self) -> None:
        assert self._loaded is not None
        changes = versions.differences(self._loaded["settings"], self._settings)
        versions.refuse_changes(changes, self._run.root)
