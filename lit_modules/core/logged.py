"""What training logs: its losses, learning rate, position and speed."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from relit.runtime import ranks

from .losses import LossHistory
from .stepping import SteppingModule
from .throughput import Throughput


class LoggedModule(SteppingModule):
    def __init__(self, lr: float, lora: Mapping[str, Any] | None) -> None:
        super().__init__(lora)
        self.term_weights: dict[str, float] = {"loss": 1.0}
        self._history = LossHistory()
        self._last_lr = lr
        self._throughput: Throughput | None = None

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            self._history, self._throughput = LossHistory(), None

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self._history.close_step()
        self._last_lr = float(optimizer.param_groups[0]["lr"])
        if self._saves_at_any_step():
            self._record({"step": self.global_step + 1})

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        trainer = self.trainer
        stepped = (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if stepped and interval and (self.global_step % interval == 0 or trainer.should_stop):
            position = self._position()
            if self._saves_at_any_step():
                del position["step"]  # Logged here too, it would outrank the next step's.
            self._record_losses(position)

    def on_train_epoch_end(self) -> None:
        self._record_losses(self._position())

    def _leave_out_step_if(self, skipped: Tensor) -> None:
        self._history.leave_out_step_if(skipped)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["relit_losses"] = self._history.state_dict() | {"lr": self._last_lr}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if "relit_losses" in checkpoint:
            self._history.load_state_dict(checkpoint["relit_losses"])
            self._last_lr = checkpoint["relit_losses"]["lr"]

    def _training_summary(self, checkpoint: dict[str, Any]) -> dict[str, float]:
        history = LossHistory()
        history.load_state_dict(checkpoint["relit_losses"])
        return history.summary(self.term_weights)

    def _record_losses(self, position: dict[str, float]) -> None:
        losses = self._history.flush(self.term_weights)
        rate = {"lr": self._last_lr} if losses else {}
        speed = self._throughput.flush() if losses and self._throughput else {}
        self._record(position | losses | rate | speed, on_bar="loss_aggr")

    def _saves_at_any_step(self) -> bool:
        """Whether a ModelCheckpoint may name a file from the logged step between two log rows.

        Only then is every step logged, as `self.log` is slow beside a small model's step.
        """
        triggers = ("_every_n_train_steps", "_train_time_interval", "save_on_exception")
        return any(
            getattr(callback, trigger, True)
            for callback in self.trainer.checkpoint_callbacks
            for trigger in triggers
        )

    def _position(self) -> dict[str, float]:
        trainer = self.trainer
        done = (trainer.fit_loop.batch_idx + 1) / trainer.num_training_batches
        return {"step": self.global_step, "epoch": round(trainer.current_epoch + done, 2)}

    def _record(self, values: Mapping[str, float], on_bar: str = "") -> None:
        """Log values that are already the same on every rank."""
        for name, value in values.items():
            self.log(name, torch.tensor(value, dtype=torch.float64), prog_bar=name == on_bar)
        if ranks.world_size() > 1:
            with warnings.catch_warnings():
                # Reading the values settles them, here where the needless advice can be hushed.
                warnings.filterwarnings("ignore", message=".*sync_dist=True")
                _ = self.trainer.callback_metrics
