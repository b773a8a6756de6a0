"""Preemption that changes nothing: save on a signal, requeue, and resume exactly."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import PurePath
from signal import SIGKILL, SIGSTOP, Signals
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning_utilities import apply_to_collection
from torch import nn

from relit.run import failure, starting_over, versions
from relit.run.checkpoints import RESUME_KEY
from relit.run.directory import RunDirectory
from relit.runtime import progress, seeds, signals
from relit.runtime.advice import hide_advice_against_resuming, hide_needless_advice
from relit.runtime.errors import RelitError
from relit.runtime.log import log

from .resume import lightning_state, own_files, trainer_setup, weight_swaps
from .resume.preemption import Action, Preemption
from .resume.resumption import Resumption


class Requeue(Callback):
    """Saves and requeues on a signal, saves periodically, and makes `fit` resume by itself.

    The run lives in the trainer's `default_root_dir`. SIGTERM saves and stops, and requeues only
    a preempted job. Ctrl-C, or a notebook's stop button, saves too; a second one stops at once.
    A step whose gradient is not finite is skipped, and ten in a row fail the run.

    It writes `checkpoints/resume-<step>.ckpt`, with a `.parts` folder beside it for a sharded
    model, and `progress.json`. It adds `metrics.csv` to a trainer that has loggers, and logs
    `skipped_steps` once a step has been skipped. After a signal it raises `SystemExit` with
    `exit_code`, or `KeyboardInterrupt`. It raises a `RelitError` if the directory is in use or
    holds a different run, or if training diverges, and an `OSError` if a save fails.

    Args:
        signal: The signal, to any rank, on which to save and run `scontrol requeue`.
        every_n_steps: Also save after this many optimiser steps.
        every_n_minutes: Also save after this much time. It bounds what a SIGKILL can cost.
        keep: How many resume checkpoints to keep.
        exit_code: The exit status after a signal.
        hang_minutes: If nothing advances for this long, print where each thread stands and, under
            SLURM, requeue from the last checkpoint. `null` turns it off.
        grace_seconds: The same, once a signal has come; the rank then exits in any case.
        asynchronous: Write periodic saves while training goes on. It keeps a copy of the
            checkpoint, or of a rank's part of it, in host memory; where that is short, it blocks.
    """

    def __init__(
        self,
        signal: str | int = "SIGUSR1",
        every_n_steps: int | None = None,
        every_n_minutes: float | None = 15.0,
        keep: int = 2,
        exit_code: int = 75,
        hang_minutes: float | None = 30.0,
        grace_seconds: float | None = 150.0,
        asynchronous: bool = True,
    ) -> None:
        given = {"every_n_steps": every_n_steps, "every_n_minutes": every_n_minutes, "keep": keep}
        given |= {"hang_minutes": hang_minutes, "grace_seconds": grace_seconds}
        for name, value in given.items():
            if value is not None and value <= 0:
                raise RelitError(f"Requeue's {name} must be above 0, not {value}")
        hide_needless_advice()
        self.every_n_steps = every_n_steps
        self.every_n_minutes = every_n_minutes
        self.keep = keep
        self.asynchronous = asynchronous
        self._preemption = Preemption(
            _signal_number(signal), exit_code, hang_minutes, grace_seconds
        )
        self._during_call = ExitStack()
        self._owns_run = self._has_trained = False
        self._resumption: Resumption | None = None
        self._validation_start: dict[str, Any] | None = None
        self._modes: dict[nn.Module, bool] = {}
        self._common_batches = 0
        self._saved_step, self._saved_time = 0, 0.0

    # Starting and ending a trainer call.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._watch(trainer)
        self._modes = {module: module.training for module in pl_module.modules()}
        lightning_state.skip_lightning_signal_handlers(trainer)
        lightning_state.drop_abandoned_sums(trainer)
        trainer_setup.use_checked_files(trainer)
        if stage != "fit":
            return
        hide_advice_against_resuming()
        # First, so that a save comes before other callbacks act on the coming batch.
        others = [
            callback for callback in lightning_state.callbacks(trainer) if callback is not self
        ]
        if any(isinstance(callback, Requeue) for callback in others):
            raise RelitError("the trainer has two Requeue callbacks; keep one")
        trainer.callbacks = [self, *others]  # type: ignore[attr-defined]
        self._resumption = None
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            lightning_state.keep_ddp_buckets(trainer)
            return
        run = RunDirectory(trainer.default_root_dir)
        if not self._owns_run:
            self._during_call.enter_context(self._owning(trainer))
        trainer_setup.use_run_directory(trainer, run)
        own_files.check_before_fit(trainer, run)
        self._resumption = Resumption(trainer, run)
        lightning_state.choose_checkpoint(trainer, self._resumption.choose)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close(trainer)

    def _close(self, trainer: Trainer, may_wait: bool = True) -> None:
        lightning_state.drop_replacements(trainer)
        if logger := trainer_setup.metrics_logger(trainer):
            logger.recording = False
        self._modes = {}
        # The run's lock is given up last, when nothing is being written any more.
        with self._during_call, closing(self._preemption):
            if self._resumption is not None:
                self._resumption.close(may_wait)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._record_failure(trainer, exception)
        # A stop inside an evaluation would leave dropout off for the next fit in this process.
        for module, training in self._modes.items():
            module.training = training
        self._close(trainer, may_wait=not isinstance(exception, KeyboardInterrupt))
        # With several ranks, Lightning has yet to end the processes that it started.
        if isinstance(exception, KeyboardInterrupt) and trainer.world_size == 1:
            lightning_state.raise_after_teardown(trainer, exception)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_during_call": ExitStack(), "_resumption": None}

    # Resuming.

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._fitting(trainer):
            self._fit.load(checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fitting(trainer):
            # Ctrl-C is deferred from here on. Earlier there is nothing to save; later the workers
            # would have started without the handler.
            self._during_call.enter_context(signals.holding_interrupt())
            self._fit.on_fit_start()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fitting(trainer):
            self._fit.on_train_start()
            self._has_trained = True
            self._saved_step, self._saved_time = trainer.global_step, time.monotonic()

    # Training.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reseed(trainer, "epoch", trainer.current_epoch)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        progress.counters[progress.STEP] = trainer.global_step
        progress.advanced()
        # The one point with no gradient in flight and no validation or log row still owed.
        if self._fitting(trainer) and batch_idx % trainer.accumulate_grad_batches == 0:
            action = self._agree(self._save_is_due(trainer.global_step))
            if action is not Action.CONTINUE:
                self._save(trainer, self._fit.mark("step"), action)
            elif self.asynchronous and self._save_is_due(trainer.global_step, share=0.5):
                self._fit.saves.prepare()
        self._reseed(trainer, "train", trainer.current_epoch, batch_idx)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        weight_swaps.reset_unsaved_tensors(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fitting(trainer):
            self._fit.on_fit_end(self.keep)
            self._leave_if_signalled(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._resumption is not None:
            self._resumption.add_to(checkpoint)
        # So that they load with weights_only=True. Resuming never rebuilds from them.
        for key in {"hyper_parameters", "datamodule_hyper_parameters"} & checkpoint.keys():
            values = apply_to_collection(checkpoint[key], PurePath, str)
            checkpoint[key] = versions.plain(values) if RESUME_KEY in checkpoint else values

    # Evaluation, which a signal abandons and the next start runs again whole.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        weight_swaps.reset_unsaved_tensors(trainer)
        self._validation_start = None
        interruptible = not trainer.sanity_checking
        if interruptible and self._fitting(trainer):
            done = trainer.fit_loop.batch_idx + 1
            interruptible = done % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
            self._validation_start = self._fit.mark("validation") if interruptible else None
        self._start_evaluation(trainer, trainer.num_val_batches if interruptible else [0])

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation(trainer, trainer.num_test_batches)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation(trainer, trainer.num_predict_batches)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        progress.advanced()
        if self._common_batches > 0:
            self._common_batches -= 1
            if not self._fitting(trainer):
                self._leave_if_signalled(trainer)
            elif (action := self._agree()) is not Action.CONTINUE:
                assert self._validation_start is not None
                self._save(trainer, self._validation_start, action)
        self._reseed(trainer, "evaluate", dataloader_idx, batch_idx)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def _start_evaluation(self, trainer: Trainer, batches: Any) -> None:
        # Ranks can confer only during the batches that all of them have.
        total = sum(batches) if isinstance(batches, list) else batches
        self._common_batches = self._preemption.smallest(1 if math.isinf(total) else total)
        self._reseed(trainer, "evaluate")

    # For DataModules and `relit.fit`, which work between and before the trainer's hooks.

    @contextmanager
    def _owning(self, trainer: Trainer, start_over: bool = False) -> Iterator[None]:
        run = RunDirectory(trainer.default_root_dir)
        with ExitStack() as stack:
            stack.enter_context(self._preemption.watching(trainer))
            if trainer.is_global_zero:
                stack.enter_context(run.owned())
                failure.clear(run)
                if start_over:
                    starting_over.move_aside(run, own_files.logged_events(trainer, run))
            if trainer.is_global_zero or not start_over:  # Rank zero may still be moving files.
                run.refuse_foreign_run()
            trainer_setup.anchor_loggers(trainer, run)
            self._owns_run = True
            stack.callback(setattr, self, "_owns_run", False)
            stack.callback(setattr, self, "_has_trained", False)
            try:
                yield
            except Exception as error:
                self._record_failure(trainer, error)
                raise

    def _record_failure(self, trainer: Trainer, error: BaseException) -> None:
        # A start that is refused leaves the run as it was.
        if self._has_trained and isinstance(error, Exception):
            failure.record(RunDirectory(trainer.default_root_dir), failure.in_words(error))

    def _watch(self, trainer: Trainer) -> None:
        if trainer.state.status == "running":  # Otherwise no teardown would end the watch.
            self._during_call.enter_context(self._preemption.watching(trainer))

    def _signalled(self) -> bool:
        return self._preemption.wanted_here() is not Action.CONTINUE

    def _leave_if_signalled(self, trainer: Trainer) -> None:
        """For moments at which nothing is unsaved. Runs on all ranks."""
        if (action := self._preemption.agree()) is not Action.CONTINUE:
            if self._fitting(trainer):
                self._fit.saves.finish()
            self._preemption.leave(trainer, action)

    @property
    def _fit(self) -> Resumption:
        assert self._resumption is not None
        return self._resumption

    def _fitting(self, trainer: Trainer) -> bool:
        return self._resumption is not None and trainer.state.fn == "fit"

    def _save_is_due(self, step: int, share: float = 1.0) -> bool:
        """Or whether `share` of the way to the next save is done."""
        steps, minutes = self.every_n_steps, self.every_n_minutes
        by_steps = steps is not None and step >= (self._saved_step // steps + share) * steps
        waited = time.monotonic() - self._saved_time
        by_time = minutes is not None and waited >= 60 * minutes * share
        return step > self._saved_step and (by_steps or by_time)

    def _agree(self, save_due: bool = False) -> Action:
        self._fit.saves.finish_if_written(self._preemption.smallest)
        return self._preemption.agree(save_due)

    def _save(self, trainer: Trainer, mark: dict[str, Any], action: Action) -> None:
        in_background = self.asynchronous and action is Action.SAVE
        if (path := self._fit.save(mark, self.keep, in_background)) is None:
            return  # The next batch asks again.
        self._saved_step, self._saved_time = trainer.global_step, time.monotonic()
        if action is not Action.SAVE:
            log.info(f"saved {path}")
            self._preemption.leave(trainer, action)

    def _reseed(self, trainer: Trainer, *position: int | str) -> None:
        if self._resumption is not None:
            seed = seeds.derive(self._resumption.seed, trainer.global_rank, *position)
            seeds.seed_globals(seed, trainer.strategy.root_device)


def _signal_number(signal: str | int) -> int:
    name = str(signal).upper().removeprefix("SIG")
    try:
        number = Signals(signal) if isinstance(signal, int) else Signals[f"SIG{name}"]
    except (KeyError, ValueError):
        raise RelitError(f"Requeue's signal {signal!r} is unknown; try SIGUSR1") from None
    if number in (SIGKILL, SIGSTOP):
        raise RelitError(f"Requeue's signal cannot be {number.name}, which no program can catch")
    return number
