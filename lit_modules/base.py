"""The training and evaluation that all tasks share. A task supplies its sums and its scores."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from relit.models.compiling import compile_layers
from relit.models.cpu import kernels, memory
from relit.models.packing.runner import Unpadded
from relit.runtime import atomic, ranks
from relit.runtime.errors import RelitError

from .core.evaluation import Evaluated, EvaluationPass, Summary
from .core.losses import LossHistory, Term, vector, with_total
from .core.optimizer import OptimizerFactory, build_optimizer, parameter_groups
from .core.pretrained import PretrainedModule


class BaseModule(PretrainedModule):
    """Exact gradients and exact evaluation, from losses given as sums and counts."""

    def __init__(self, lr: float, weight_decay: float, optimizer: OptimizerFactory | None) -> None:
        super().__init__()
        if not (lr >= 0 and weight_decay >= 0):
            raise RelitError(f"lr and weight_decay must be at least 0, not {lr} and {weight_decay}")
        self.lr = lr
        self.weight_decay = weight_decay
        self._optimizer_factory = optimizer
        # The loss is the weighted sum of these components.
        self._loss_weights: dict[str, float] = {"loss": 1.0}
        self._compiles = False
        self._history = LossHistory()
        self._step_counts: Tensor | None = None
        self._last_lr = lr
        self._pass = EvaluationPass()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Otherwise a network that the user wraps or replaces would be saved, but never run.
        if name == "model" and isinstance(unpadded := vars(self).get("_unpadded"), Unpadded):
            vars(self)["_unpadded"] = unpadded.for_model(value)

    # What a task defines.

    def _loss_terms(self, batch: Any) -> dict[str, Term]:
        """Every component of the training loss, always the same names in the same order."""
        raise NotImplementedError

    def _evaluate(self, batch: Any, split: str) -> Evaluated:
        """`split` is "eval", "test" or "predict", which has no labels."""
        return Evaluated(self._loss_terms(batch))

    def _summarize(self, means: dict[str, float], outputs: list[Any], split: str) -> Summary:
        return Summary(means)

    # Training.

    def configure_optimizers(self) -> Optimizer:
        groups = parameter_groups(self, self.lr, self.weight_decay)
        return build_optimizer(groups, self._optimizer_factory, self.device)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self._history = LossHistory()
        if self.trainer.strategy.root_device.type == "cpu":
            kernels.install(self.model)
            memory.keep_freed()
            callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
            if not any(isinstance(callback, _AfterException) for callback in callbacks):
                callbacks.append(_AfterException())
        if self._compiles and not compile_layers(self.model):
            raise RelitError(f"compile: found no transformer layer in {type(self.model).__name__}")

    def teardown(self, stage: str) -> None:
        if self.trainer.strategy.root_device.type == "cpu":
            kernels.uninstall(self.model)
            memory.release()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        terms = self._loss_terms(batch)
        accumulate = self.trainer.accumulate_grad_batches
        weight = 0.0 if batch.get("filler") else 1.0
        self._history.add(terms, len(batch.get("index", ())), weight)
        if "step_counts" in batch:
            if batch_idx % accumulate == 0 or self._step_counts is None:
                mine = vector([batch["step_counts"][name] for name in terms], self.device)
                self._step_counts = ranks.summed(mine)
            counts = self._step_counts
            # Undo the division by micro-batches in Lightning, and by ranks in DDP.
            weight *= accumulate * self.trainer.world_size
        else:  # A foreign loader: the mean of micro-batch means is all that can be had.
            counts = vector([term.size for term in terms.values()], self.device)
        weighted = torch.stack([self._loss_weights[n] * t.total.float() for n, t in terms.items()])
        return (weighted / counts.clamp(min=1)).sum() * weight

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self._history.close_step()
        self._last_lr = float(optimizer.param_groups[0]["lr"])
        # Every step, because ModelCheckpoint names its files from the logged step.
        self._record({"step": self.global_step + 1})

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        trainer = self.trainer
        stepped = (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if stepped and interval and (self.global_step % interval == 0 or trainer.should_stop):
            self._record_losses()

    def on_train_epoch_end(self) -> None:
        self._record_losses()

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
        return history.summary(self._loss_weights)

    def _record_losses(self) -> None:
        losses = self._history.flush(self._loss_weights)
        rate = {"lr": self._last_lr} if losses else {}
        self._record(self._position() | losses | rate, on_bar="loss_aggr")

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

    # Evaluation.

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._pass.add(batch, self._evaluate(batch, "eval"))

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._pass.add(batch, self._evaluate(batch, "test"))

    def predict_step(self, batch: Any, batch_idx: int) -> list[Any]:
        evaluated = self._evaluate(batch, "predict")
        self._pass.add(batch, evaluated)
        return [] if batch.get("filler") else evaluated.outputs

    def on_validation_epoch_start(self) -> None:
        self._pass = EvaluationPass()

    def on_test_epoch_start(self) -> None:
        self._pass = EvaluationPass()

    def on_predict_epoch_start(self) -> None:
        self._pass = EvaluationPass()

    def on_validation_epoch_end(self) -> None:
        self._record(self._finish_pass("eval"), on_bar="eval_loss")
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._record(self._position())

    def on_test_epoch_end(self) -> None:
        self._record(self._finish_pass("test"))

    def on_predict_epoch_end(self) -> None:
        self._finish_pass("predict")

    def _finish_pass(self, split: str) -> dict[str, float]:
        finished, self._pass = self._pass, EvaluationPass()
        means, outputs = finished.gather()
        summary = self._summarize(with_total(means, self._loss_weights), outputs, split)
        metrics = summary.metrics | finished.speed()
        trainer = self.trainer
        if trainer.is_global_zero and not (trainer.sanity_checking or trainer.fast_dev_run):  # type: ignore[attr-defined]
            for name, content in summary.files.items():
                write = atomic.write_bytes if isinstance(content, bytes) else atomic.write_json
                write(Path(trainer.default_root_dir, split, name), content)
        return {f"{split}_{name}": value for name, value in metrics.items()}


class _AfterException(Callback):
    """An error or Ctrl-C skips a module's `teardown`, and Lightning tells only callbacks."""

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if isinstance(pl_module, BaseModule):
            BaseModule.teardown(pl_module, "")
