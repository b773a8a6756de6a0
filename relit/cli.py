"""The LightningCLI behind `relit fit`, `validate`, `test` and `predict`."""

import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

import relit.datamodules
import relit.lit_modules  # noqa: F401  With the line above, makes short class names work.
from relit import workflow
from relit.callbacks.resume.own_files import refuse_foreign_predictions
from relit.commands.folders import expand_folders, expanded
from relit.lit_modules.base import BaseModule
from relit.run import checkpoints, revisions, starting_over
from relit.run.directory import RunDirectory
from relit.run.weights import exported_checkpoint, load_weights, newest_checkpoint
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.strategies.sharded import building_for
from relit.workflow.equipment import equip, trainer_options, watching_the_build
from relit.workflow.options.parser import Parser
from relit.workflow.options.splits import let_later_splits_win
from relit.workflow.other_evaluations import results_folder
from relit.workflow.recording import recording
from relit.workflow.results import report
from relit.workflow.saved_config import SavedConfig

__all__: list[str] = []


class _MatmulPrecision(Callback):
    """A callback, because a spawned rank does not inherit torch's setting."""

    def __init__(self, precision: str) -> None:
        self._precision = precision

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        torch.set_float32_matmul_precision(self._precision)


def _make_module(kind: Any, *args: Any, _trained_source: Any = None, **kwargs: Any) -> Any:
    if _trained_source is not None and issubclass(kind, BaseModule):
        return kind._rebuilt(_trained_source, **kwargs)
    return kind(*args, **kwargs)


class RelitCLI(LightningCLI):
    _command: str | None = None

    def __init__(self, args: ArgsType = None) -> None:
        words = sys.argv[1:] if args is None else args
        if isinstance(words, list) and words:
            self._command = words[0]
        super().__init__(
            args=args,
            save_config_callback=None,
            seed_everything_default=0,
            trainer_defaults={"default_root_dir": "runs/default"},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_class=Parser,
            parser_kwargs={"prog": "relit", "exit_on_error": False},
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        fixed = {"weights_only", "verbose", "return_predictions"}
        return {name: skipped | fixed for name, skipped in LightningCLI.subcommands().items()}

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        """Only the one in use, as each parser takes a while to build."""
        known = self.subcommands()
        in_use = {name: known[name] for name in known if name == self._command} or known
        vars(self)["subcommands"] = lambda: in_use
        super()._add_subcommands(parser, **kwargs)
        del vars(self)["subcommands"]

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        let_later_splits_win(parser)
        parser.add_argument(
            "--load_best",
            type=bool,
            default=False,
            help="After training, evaluate and export ModelCheckpoint's best, not the last.",
        )
        parser.add_argument(
            "--start_over",
            type=bool,
            nargs="?",
            const=True,
            default=False,
            help="For fit: move the old run's files to previous-<n>/ and begin again.",
        )
        parser.add_argument(
            "--matmul_precision",
            type=Literal["highest", "high", "medium"] | None,
            default=None,
            help="Precision of float32 matrix products: high allows TF32, and medium bfloat16.",
        )

    def _parse_ckpt_path(self) -> None:
        """Lightning's version lets a checkpoint's settings overrule the command line unasked."""

    def instantiate_classes(self) -> None:
        options = self.config[self.subcommand]
        # config.yaml names this run's folder wherever it is used, but keeps a node's $TMPDIR open.
        options.trainer.default_root_dir = expanded(options.trainer.default_root_dir or ".")
        self._stored_options = options.clone()
        self._stored_options.pop("start_over")
        expand_folders(options)
        self._run = RunDirectory(options.trainer.default_root_dir)
        self._weights = self._find_weights(options.ckpt_path)
        source: Any = self._weights
        if source is not None and source != self._run.model:
            source = checkpoints.read_outline(source).get("relit_blueprint")
        # The extra argument singles out the run's own module from any other in the config.
        config = self.config.clone()
        model = config[self.subcommand].model
        model.dict_kwargs = {**model.get("dict_kwargs", {}), "_trained_source": source}
        instantiators = [(_make_module, LightningModule, True)]
        commits = {} if self._starts_over() else revisions.recorded(self._run)
        building = building_for(options.trainer.strategy)
        with self._watching(options.trainer), revisions.pinning(commits), building:
            self.config_init = self.parser.instantiate(config, instantiators=instantiators)
        self.model = self.config_init[self.subcommand].model
        self.datamodule = self.config_init[self.subcommand].get("data")
        self.trainer = self.instantiate_trainer()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options = self.config_init[self.subcommand].trainer
        self._output = RunDirectory(self._output_folder(options))
        options.default_root_dir = str(self._output.root)
        try:
            trainer = super().instantiate_trainer(**trainer_options(options, self._output.root))
        except ValueError as error:
            raise RelitError(f"trainer: {error}") from error
        if self.subcommand != "predict":
            trainer.callbacks.append(SavedConfig(self._config_text()))  # type: ignore[attr-defined]
        if precision := self.config[self.subcommand].matmul_precision:
            trainer.callbacks.append(_MatmulPrecision(precision))  # type: ignore[attr-defined]
        equip(trainer, self.model)
        return trainer

    def fit(
        self, model: LightningModule, datamodule: Any = None, ckpt_path: str | None = None
    ) -> None:
        start = None if ckpt_path == "last" else ckpt_path
        options = {name: self.config["fit"][name] for name in ("load_best", "start_over")}
        workflow.fit(self.trainer, model, datamodule, ckpt_path=start, **options)

    def validate(self, model: LightningModule, datamodule: Any = None, **_: Any) -> None:
        self._evaluate("eval", self.trainer.validate, model, datamodule)

    def test(self, model: LightningModule, datamodule: Any = None, **_: Any) -> None:
        self._evaluate("test", self.trainer.test, model, datamodule)

    def predict(self, model: LightningModule, datamodule: Any = None, **_: Any) -> None:
        refuse_foreign_predictions(self._run, model, datamodule, "predict")
        self._load_weights(model)
        self.trainer.predict(model, datamodule=datamodule, return_predictions=False)
        if isinstance(model, BaseModule):
            log.info(f"the predictions are in {self._run.root / 'predict'}")

    def _watching(self, trainer_config: Any) -> AbstractContextManager[None]:
        return watching_the_build(trainer_config, self._run.root)

    def _config_text(self) -> str:
        return self._parser(self.subcommand).dump(self._stored_options, skip_none=False)

    def _output_folder(self, options: Any) -> Path:
        if self.subcommand not in ("validate", "test"):
            return self._run.root
        is_test = self.subcommand == "test"
        limit = options.limit_test_batches if is_test else options.limit_val_batches
        scored = (self._weights, self.model, self.datamodule, 1.0 if limit is None else limit)
        return results_folder(self._run, "test" if is_test else "eval", *scored)

    def _starts_over(self) -> bool:
        is_asked = self.subcommand == "fit" and self.config["fit"].start_over
        return is_asked and starting_over.is_due(self._run)

    def _find_weights(self, given: str | None) -> Path | None:
        """A checkpoint, the run's export, or None for the module's own `pretrained`."""
        newest = newest_checkpoint(self._run)
        if self.subcommand == "fit":
            if self._starts_over():
                newest = None
            return newest or (None if given in (None, "last") else Path(given))
        if given == "best":
            return checkpoints.best_checkpoint(self._run)
        if given is None and self._run.finished and self._run.model.is_dir():
            model = self.config[self.subcommand].model
            # In 16 bits, merged adapters round differently, and would change the run's scores.
            has_lora = model.get("init_args.lora") is not None and self.subcommand != "predict"
            if model.class_path.startswith("relit.") and not has_lora:
                return self._run.model
            # A subclass may have adapters or weights beside `.model`, which no export rebuilds.
            return exported_checkpoint(self._run) or self._run.model
        return newest if given is None or (given == "last" and newest) else Path(given)

    def _load_weights(self, model: LightningModule) -> None:
        if self._weights is not None:
            load_weights(model, self._weights)
            return
        source = model.hparams.get("pretrained")
        named = source if isinstance(source, str) else "a freshly initialised model"
        log.info(f"using the weights of {named}, as {self._run.root} has no trained ones")

    def _evaluate(self, prefix: str, evaluate: Any, model: LightningModule, data: Any) -> None:
        output = self._output
        writes = self.trainer.is_global_zero and not self.trainer.fast_dev_run  # type: ignore[attr-defined]
        output.refuse_foreign(output.results(prefix))
        refuse_foreign_predictions(output, model, data, prefix)
        self._load_weights(model)
        if writes and output.root != self._run.root:
            self._run.claim(output.root)
            SavedConfig(self._config_text()).write(output)
            log.info(f"the run's own results are kept; these go to {output.root}")
        with recording(self.trainer, model, data):
            scores = evaluate(model, datamodule=data, verbose=False)
        results = report(self.trainer, prefix, scores, data)
        if writes and output.finished:
            atomic.write_json(output.all_results, atomic.read_json(output.all_results) | results)
