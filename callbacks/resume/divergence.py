"""Counting the steps that were skipped for a non-finite gradient, and failing on a streak."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from relit.run.directory import RunDirectory
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.tasks.handshake import AveragesLosses, NamesExamples

from . import checkpoint_files, lightning_patches
from .step_guard import RunningStatistics, StepGuard

_FATAL_STREAK = 10
_MOST_UNREAD_STEPS = 100
_MOST_EXAMPLES_SHOWN = 32


@dataclass
class _Step:
    number: int  # From 1, as in metrics.csv.
    optimizer: int
    epoch: int
    batches: list[int]
    verdict: Tensor


class Divergence(Callback):
    """The part of `Requeue` that skips steps with a non-finite gradient.

    Verdicts are read where the host waits for the device anyway: at logged steps, validations,
    saves and the ends of epochs. When they are read changes neither the counts nor the failure.
    """

    def __init__(self, run: RunDirectory, finish_save: Callable[[], None]) -> None:
        self.skipped_steps = 0
        self._run, self._finish_save = run, finish_save
        # By optimiser: the first step, its examples and the length of the present streak.
        self._streaks: dict[int, dict[str, Any]] = {}
        self._unread: list[_Step] = []
        self._batches: list[int] = []
        self._skipped_in_batch: list[Tensor] = []
        self._patches = ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        """A spawned loader worker gets the trainer along with a method of the DataModule."""
        return self.__dict__ | {"_patches": ExitStack(), "_finish_save": None}

    @property
    def streak_start(self) -> int | None:
        return min((streak["step"] for streak in self._streaks.values()), default=None)

    def state(self) -> dict[str, Any]:
        """Read the verdicts so far, and return what a resume needs. Runs on all ranks."""
        self._read()
        return {"skipped_steps": self.skipped_steps, "streaks": dict(self._streaks)}

    def restore(self, state: dict[str, Any]) -> None:
        self.skipped_steps, self._streaks = state["skipped_steps"], dict(state["streaks"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer = trainer
        self._averager = pl_module if isinstance(pl_module, AveragesLosses) else None
        self._statistics = RunningStatistics(trainer)
        self._guard = guard = StepGuard(trainer, self._note_step)
        patches = lightning_patches.guarding_steps(trainer, guard.step, guard.inspect)
        self._patches.enter_context(patches)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self._batches:
            self._statistics.remember()
        self._batches.append(batch_idx)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        self._guard.note_loss(loss)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        for skipped in self._skipped_in_batch:
            self._statistics.restore_if(skipped)
            if self._averager is not None:
                self._averager._leave_out_step_if(skipped)
        if self._skipped_in_batch:
            self._batches, self._skipped_in_batch = [], []
        is_logged = lightning_patches.is_logged_step(trainer)
        if is_logged or len(self._unread) >= _MOST_UNREAD_STEPS:
            self._read()
        if is_logged and self.skipped_steps:
            lightning_patches.forget_batch_end_values(trainer)
            count = torch.tensor(float(self.skipped_steps))
            pl_module.log("skipped_steps", count, batch_size=1)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batches = []
        self._read()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._read()
        if self._streaks:
            self._fail(min(self._streaks.values(), key=lambda one: one["step"]), "to the run's end")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._patches.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._patches.close()

    def _note_step(self, optimizer: Optimizer, verdict: Tensor) -> None:
        trainer = self._trainer
        which = next((n for n, one in enumerate(trainer.optimizers) if one is optimizer), 0)
        number, epoch = trainer.global_step + 1, trainer.current_epoch
        self._unread.append(_Step(number, which, epoch, self._batches, verdict))
        self._skipped_in_batch.append(verdict[0])

    def _read(self) -> None:
        steps, self._unread = self._unread, []
        verdicts = torch.stack([step.verdict for step in steps]).tolist() if steps else []
        for step, (skipped, beyond_scaling) in zip(steps, verdicts, strict=True):
            if not skipped:
                self._streaks.pop(step.optimizer, None)
                continue
            self.skipped_steps += 1
            if self._guard.scaler is not None and not beyond_scaling:
                continue  # This is how fp16 finds its loss scale.
            examples = self._describe(step)
            log.warning(f"skipped step {step.number:,}, whose gradient is not finite ({examples})")
            first = {"step": step.number, "examples": examples, "length": 0}
            streak = self._streaks.get(step.optimizer, first)
            self._streaks[step.optimizer] = streak = streak | {"length": streak["length"] + 1}
            if streak["length"] >= _FATAL_STREAK:
                self._fail(streak, f"for {_FATAL_STREAK} steps in a row")

    def _describe(self, step: _Step) -> str:
        loader, batches = self._trainer.train_dataloader, step.batches
        place = f"epoch {step.epoch}"
        if not batches:  # The optimiser was stepped from a hook, between batches.
            return place
        first, last = batches[0], batches[-1]
        place += f", batch {first}" if first == last else f", batches {first} to {last}"
        if not isinstance(loader, NamesExamples):
            return place
        examples = loader._name_examples(step.epoch, first, last + 1)
        hidden = len(examples) - _MOST_EXAMPLES_SHOWN
        shown = ", ".join(examples[:_MOST_EXAMPLES_SHOWN]) + f" and {hidden:,} more" * (hidden > 0)
        return f"{place}: examples {shown}"

    def _fail(self, streak: dict[str, Any], duration: str) -> NoReturn:
        trainer, kept = self._trainer, None
        self._finish_save()  # Otherwise it would become the newest checkpoint after all.
        if trainer.is_global_zero:
            kept = checkpoint_files.go_back_before(self._run.checkpoints, streak["step"])
        trainer.strategy.barrier()  # A launcher that sees one rank fail ends the others.
        where = f", and the run resumes from {kept}" if kept else ""
        raise RelitError(
            f"training has diverged: the gradient was not finite from step {streak['step']:,} "
            f"({streak['examples']}) {duration}. Those steps changed no weight{where}. "
            "Check the examples; or try another precision, gradient_clip_val or a lower rate"
        )
