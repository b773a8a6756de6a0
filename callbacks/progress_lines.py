"""Progress for a log file, in which a bar would show nothing until the job ends."""

from typing import Any

from lightning import Callback, LightningModule, Trainer

from relit.runtime.progress import Progress


class ProgressLines(Callback):
    def __init__(self, every_n_seconds: float = 30.0) -> None:
        self._interval = every_n_seconds
        self._steps = self._batches = Progress("")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._steps = Progress("step", trainer.estimated_stepping_batches, self._interval)
        self._steps.skip_to(trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *arguments: Any) -> None:
        def losses() -> str:
            shown = {k: v for k, v in trainer.callback_metrics.items() if k.endswith("loss")}
            return "".join(f", {name} {float(value):.4g}" for name, value in shown.items())

        self._steps.advance(trainer.global_step - self._steps.done, losses)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start("validation", trainer.num_val_batches)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start("test", trainer.num_test_batches)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start("prediction", trainer.num_predict_batches)

    def on_validation_batch_end(self, trainer: Trainer, *arguments: Any) -> None:
        self._batches.advance()

    def on_test_batch_end(self, trainer: Trainer, *arguments: Any) -> None:
        self._batches.advance()

    def on_predict_batch_end(self, trainer: Trainer, *arguments: Any) -> None:
        self._batches.advance()

    def _start(self, name: str, batches: Any) -> None:
        total = sum(batches) if isinstance(batches, list) else batches
        self._batches = Progress(f"{name} batch", total, self._interval)
