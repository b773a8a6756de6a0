"""The training and evaluation that all tasks share. A task supplies its sums and its scores."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from relit.models.compiling import compile_layers
from relit.models.packing.classifier import UnpaddedClassifier
from relit.models.packing.encoder import UnpaddedEncoder, encoder_inputs
from relit.models.packing.runner import Unpadded
from relit.models.recomputing import recompute_activations
from relit.run.directory import RunDirectory
from relit.runtime import ranks
from relit.runtime.advice import hide_advice_on_tensor_cores
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.tasks.named_sets import SPLIT_OF_PREFIX, loader_names, names_in, prefix_of

from .core.cpu_speedups import CpuSpeedups, runs_on_cpu
from .core.evaluation import Collector, Evaluated, EvaluationPass, Summary, write_file
from .core.logged import LoggedModule
from .core.losses import Term, check_terms, scaled, vector, with_total
from .core.old_hooks import OldHooks
from .core.optimizer import OptimizerFactory, build_optimizer, parameter_groups
from .core.precision import warn_of_lost_updates
from .core.throughput import Throughput, hint_at_16_bits

_Runner = TypeVar("_Runner", bound=Unpadded)


class BaseModule(LoggedModule, OldHooks):
    """Exact gradients and exact evaluation, from losses given as sums and counts.

    A subclass calls `load_network` in its `__init__` and defines `loss_terms`; for scores and
    predictions, also `evaluate_batch` and `summarize_split`. Its batches are a `TaskDataModule`'s.

    It logs `loss`, each term, `lr`, `epoch` and the speed. After an evaluation it logs the
    `Summary`'s metrics, and writes its files to `eval/`, `test/` or `predict/`. Each named set is
    summarised by itself, as `eval_<name>_<metric>` and in `eval/<name>/`.

    Args:
        lr: The peak learning rate.
        weight_decay: Applied to all but biases and normalisation weights.
        optimizer: Any torch optimiser; AdamW by default. It is given `lr` and `weight_decay`.
        packing: Compute real tokens only. If off, or not possible, sorted sub-batches are used.
        compile: Compile the network's layers with torch.compile.
        lora: Train LoRA adapters on a frozen base. It holds settings of peft's `LoraConfig`.
        activation_checkpointing: Save memory by computing each layer again in backward.

    Attributes:
        term_weights: The loss is the sum of these terms' means, each times its weight.
        current_set: The name of the set that is being evaluated or summarised, if it has one.

    Raises:
        RelitError: If a hook is missing, or a term's count differs from the DataModule's.
    """

    def __init__(
        self,
        lr: float = 5e-5,
        weight_decay: float = 0.0,
        optimizer: OptimizerFactory | None = None,
        *,
        packing: bool = True,
        compile: bool = False,
        lora: dict[str, Any] | None = None,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__(lr, lora)
        if not (lr >= 0 and weight_decay >= 0):
            raise RelitError(f"lr and weight_decay must be at least 0, not {lr} and {weight_decay}")
        hide_advice_on_tensor_cores()
        self.lr = lr
        self.weight_decay = weight_decay
        self._optimizer_factory = optimizer
        self._packs, self._compiles = packing, compile
        self._recomputes = activation_checkpointing
        self._runners: dict[tuple[Any, ...], Any] = {}
        self._step_counts: list[int | Tensor] | None = None
        self.current_set = ""
        self._pass = EvaluationPass()
        self._earlier_passes: list[EvaluationPass] = []

    # What a task defines.

    def loss_terms(self, batch: Any) -> dict[str, Term]:
        """Each term of the training loss, always under the same names and in the same order.

        A term's size must be what the DataModule's `count_targets` gives under its name.
        """
        raise RelitError(f"{type(self).__qualname__} must define loss_terms")

    def evaluate_batch(self, batch: Any, split: str) -> Evaluated:
        """Terms to average and an output per example; by default, the loss terms alone.

        `split` is "eval", "test" or "predict", which has no labels.
        """
        if split == "predict":
            raise RelitError(f"to predict, {type(self).__qualname__} must define evaluate_batch")
        return Evaluated(self.loss_terms(batch))

    def summarize_split(self, means: dict[str, float], outputs: list[Any], split: str) -> Summary:
        """The split's metrics and files, from each term's mean and all outputs in input order."""
        return Summary(means)

    # What a task calls.

    def run_encoder(self, batch: Mapping[str, Any], *outputs: str) -> tuple[Tensor, ...]:
        """The network's named outputs for each token, computed with no work on padding.

        `batch` has right-padded `input_ids`, and may have `token_type_ids`. Each output is
        [examples, length, ...], with zeros at padding.
        """
        return self._runner(UnpaddedEncoder, outputs)(*encoder_inputs(batch))

    def run_classifier(self, batch: Mapping[str, Any]) -> Tensor:
        """A sequence classifier's logits, [rows, classes], for a batch as in `run_encoder`."""
        return self._runner(UnpaddedClassifier).logits(*encoder_inputs(batch))

    def _runner(self, kind: type[_Runner], *options: Any) -> _Runner:
        """It is made anew for a network that the user has wrapped or replaced."""
        key = (kind, *options)
        if key not in self._runners or self._runners[key].model is not self.model:
            self._runners[key] = kind(self.model, *options, packing=self._packs)  # type: ignore[misc]
        return self._runners[key]

    # Training.

    def configure_optimizers(self) -> Optimizer:
        groups = parameter_groups(self, self.lr, self.weight_decay)
        return build_optimizer(groups, self._optimizer_factory, self.device)

    def configure_callbacks(self) -> Any:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        has_them = any(isinstance(one, CpuSpeedups) for one in callbacks)
        # Even a callback that does nothing costs Lightning six calls a step.
        return [] if has_them or not runs_on_cpu(self.trainer) else [CpuSpeedups()]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and self._recomputes:
            recompute_activations(self.model)
        if stage == "fit":
            self._step_counts = None
            self._warn_of_unexported_weights()
            hint_at_16_bits(self.trainer.strategy.root_device, self.trainer.precision)
            warn_of_lost_updates(self, self.trainer.precision, self.lr)
        if self._compiles and not compile_layers(self.model):
            raise RelitError(f"compile: found no transformer layer in {type(self.model).__name__}")

    def _warn_of_unexported_weights(self) -> None:
        exported = set(self.model.parameters())
        trained = (
            name for name, w in self.named_parameters() if w.requires_grad and w not in exported
        )
        if outside := sorted({name.partition(".")[0] for name in trained}):
            log.warning(
                f"the export will lack {type(self).__qualname__}'s {', '.join(outside)}, as it "
                "holds only `model`; checkpoints hold all weights"
            )

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if self._throughput is None:
            self._throughput = Throughput(self.model, self.device, self.trainer.precision)
        self._throughput.add(batch)
        terms = self.loss_terms(batch)
        # Reading a size that lies on a GPU waits for it, so only the first batch's is read.
        is_first = self._step_counts is None
        check_terms(
            type(self).__qualname__, terms, self.term_weights, batch.get("counts"), is_first
        )
        accumulate = self.trainer.accumulate_grad_batches
        weight = 0.0 if batch.get("filler") else 1.0
        self._history.add(terms, len(batch.get("index", ())), weight)
        if "step_counts" in batch:
            if batch_idx % accumulate == 0 or self._step_counts is None:
                self._step_counts = self._over_ranks([batch["step_counts"][name] for name in terms])
            counts = self._step_counts
            # Undo the division by micro-batches in Lightning, and by ranks in DDP.
            weight *= accumulate * self.trainer.world_size
        else:  # A foreign loader: the mean of micro-batch means is all that can be had.
            counts = [*vector([term.size for term in terms.values()], self.device).clamp(min=1)]
        first, *others = (
            scaled(term.total.float(), self.term_weights[name]) / count
            for (name, term), count in zip(terms.items(), counts, strict=True)
        )
        return scaled(sum(others, first), weight)

    def _over_ranks(self, counts: list[int]) -> list[int | Tensor]:
        """Each count's total, at least 1. A lone rank's stay on the host, which saves launches."""
        if ranks.world_size() == 1:
            return [max(count, 1) for count in counts]
        return [*ranks.summed(vector(counts, self.device)).clamp(min=1)]

    # Evaluation.

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._turn_to_set("eval", dataloader_idx)
        self._pass.add(batch, self.evaluate_batch(batch, "eval"))

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._turn_to_set("test", dataloader_idx)
        self._pass.add(batch, self.evaluate_batch(batch, "test"))

    def predict_step(self, batch: Any, batch_idx: int) -> list[Any]:
        evaluated = self.evaluate_batch(batch, "predict")
        self._pass.add(batch, evaluated)
        return [] if batch.get("filler") else evaluated.outputs

    def on_validation_epoch_start(self) -> None:
        if self._throughput is not None:
            self._throughput.stop()
        self._start_split("eval")

    def on_test_epoch_start(self) -> None:
        self._start_split("test")

    def on_predict_epoch_start(self) -> None:
        self._start_split("predict")

    def on_validation_epoch_end(self) -> None:
        for prefix, metrics in self._finish_split("eval").items():
            self._record(metrics, on_bar=f"{prefix}_loss")
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._record(self._position())

    def on_test_epoch_end(self) -> None:
        for metrics in self._finish_split("test").values():
            self._record(metrics)

    def on_predict_epoch_end(self) -> None:
        self._finish_split("predict")

    def _output_collector(self) -> Collector | None:
        """None keeps every output of `evaluate_batch` until the split ends."""
        return None

    def _set_names(self, split: str) -> list[str]:
        loaders = getattr(self.trainer, f"{SPLIT_OF_PREFIX[split]}_dataloaders")
        return [""] if split == "predict" else loader_names(loaders)

    def _start_split(self, split: str) -> None:
        self._earlier_passes, self._pass = [], EvaluationPass(self._output_collector())
        self.current_set = self._set_names(split)[0]

    def _turn_to_set(self, split: str, number: int) -> None:
        """Sets come one after another. All are summarised at the end, outside a step's autocast."""
        while number > len(self._earlier_passes):
            self._pass.pause()
            self._earlier_passes.append(self._pass)
            self._pass = EvaluationPass(self._output_collector())
            self.current_set = self._set_names(split)[number]

    def _finish_split(self, split: str) -> dict[str, dict[str, float]]:
        """Each set's metrics, by their prefix."""
        self._pass.pause()
        names, passes = self._set_names(split), [*self._earlier_passes, self._pass]
        if len(passes) == 1 < len(names):  # A subclass has a step of its own.
            if self._pass.batches and names_in(self.trainer.datamodule, SPLIT_OF_PREFIX[split]):  # type: ignore[attr-defined]
                raise RelitError(
                    f"{type(self).__qualname__} would mix the sets {', '.join(names)}; "
                    "pass dataloader_idx on to BaseModule's validation_step and test_step"
                )
            names = [""]
        metrics = {}
        for name, finished in zip(names, passes, strict=False):
            self.current_set, self._pass, prefix = name, finished, prefix_of(split, name)
            metrics[prefix] = {f"{prefix}_{k}": v for k, v in self._finish_pass(split).items()}
        self.current_set, self._earlier_passes, self._pass = "", [], EvaluationPass()
        return metrics

    def _finish_pass(self, split: str) -> dict[str, float]:
        self._pass.resume()
        means, outputs = self._pass.gather()
        summary = self.summarize_split(with_total(means, self.term_weights), outputs, split)
        metrics = summary.metrics | self._pass.speed()
        trainer = self.trainer
        if trainer.is_global_zero and not (trainer.sanity_checking or trainer.fast_dev_run):  # type: ignore[attr-defined]
            run = RunDirectory(trainer.default_root_dir)
            for name, content in summary.files.items():
                write_file(run.claim(run.root / split / self.current_set / name), content)
        return metrics
