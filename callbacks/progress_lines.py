"""Progress for a log file, in which a bar would show nothing until the job ends."""

import time
from typing import Any

from lightning import Callback, LightningModule, Trainer

from relit.runtime.log import log
from relit.runtime.progress import pace


class ProgressLines(Callback):
    def __init__(self, every_n_seconds: float = 30.0) -> None:
        self._interval = every_n_seconds
        self._last_line = 0.0
        self._training_since = self._evaluating_since = (0.0, 0)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_line = time.monotonic()
        self._training_since = (self._last_line, trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *arguments: Any) -> None:
        if self._is_due():
            shown = {k: v for k, v in trainer.callback_metrics.items() if k.endswith("loss")}
            losses = "".join(f", {name} {float(value):.4g}" for name, value in shown.items())
            total = trainer.estimated_stepping_batches
            log.info(f"step {pace(trainer.global_step, total, self._training_since)}{losses}")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluating_since = (time.monotonic(), 0)
        self._last_line = self._last_line or time.monotonic()

    def on_validation_batch_end(self, trainer: Trainer, *arguments: Any) -> None:
        self._evaluated("validation", trainer.num_val_batches)

    def on_test_batch_end(self, trainer: Trainer, *arguments: Any) -> None:
        self._evaluated("test", trainer.num_test_batches)

    def on_predict_batch_end(self, trainer: Trainer, *arguments: Any) -> None:
        self._evaluated("prediction", trainer.num_predict_batches)

    on_test_start = on_predict_start = on_validation_start

    def _evaluated(self, name: str, batches: Any) -> None:
        start, done = self._evaluating_since
        self._evaluating_since = (start, done + 1)
        if self._is_due():
            total = sum(batches) if isinstance(batches, list) else batches
            log.info(f"{name} batch {pace(done + 1, total, (start, 0))}")

    def _is_due(self) -> bool:
        due = time.monotonic() - self._last_line >= self._interval
        if due:
            self._last_line = time.monotonic()
        return due
