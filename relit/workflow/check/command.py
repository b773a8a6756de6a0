"""The command line of `relit check`, and its report."""

import argparse
import math
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import StrategyRegistry
from lightning.pytorch.utilities import CombinedLoader
from torch.nn.parameter import is_lazy

from relit.cli import RelitCLI
from relit.commands.suggestions import did_you_mean
from relit.datamodules import BaseDataModule
from relit.datamodules.core.survey import Survey, lenient, refuse_bad_sources, survey
from relit.datamodules.pipeline.description import SPLITS
from relit.datamodules.pipeline.policy import Policy
from relit.run import revisions
from relit.runtime.errors import RelitError
from relit.strategies import ShardedStrategy
from relit.strategies.refusals import refuse_unexportable

from ..equipment import trainer_options
from .examples import example_lines, printable
from .rehearsal import Outlook, rehearse

# These give any trainer one CPU device, and keep it from printing or running anything by itself.
_STAND_IN = {
    "accelerator": "cpu",
    "strategy": "auto",
    "devices": 1,
    "num_nodes": 1,
    "sync_batchnorm": False,
    "profiler": None,
    "fast_dev_run": False,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "relit check",
        usage="relit check --config FILE [fit's options] [--all] [--sample N] [--examples N]",
        description="Without training or a GPU: download the model, read and cache the data, and "
        "report on it. The status is 1 if relit fit would refuse.",
        allow_abbrev=False,
    )
    parser.add_argument("--all", action="store_true", help="Read all of a stream, not a sample.")
    parser.add_argument(
        "--sample", type=int, default=2000, metavar="N", help="Records in a sample (2000)."
    )
    parser.add_argument(
        "--examples", type=int, default=3, metavar="N", help="Examples to show of each split (3)."
    )
    options, for_fit = parser.parse_known_args(arguments)
    if options.sample < 1 or options.examples < 0:
        parser.error("--sample must be at least 1, and --examples at least 0")
    with tempfile.TemporaryDirectory() as scratch:
        sample = None if options.all else options.sample
        _CheckCLI(["fit", *for_fit], Path(scratch), sample, options.examples)


class _CheckCLI(RelitCLI):
    """It reads a config as `relit fit` does, and checks where that would train."""

    def __init__(self, args: list[str], scratch: Path, sample: int | None, examples: int) -> None:
        self._scratch, self._sample, self._examples = scratch, sample, examples
        self._problems: list[str] = []
        super().__init__(args)

    def parse_arguments(self, parser: Any, args: Any) -> None:
        # Lightning warns when it is given arguments although the process has some of its own.
        self.config = parser.parse_args(args)

    def instantiate_classes(self) -> None:
        # SLURM sets these only in the job, but the folders that use them have to be checked here.
        wanted = re.findall(r"\$\{?(SLURM_\w+|TMPDIR)", str(self.config))
        unset = [name for name in dict.fromkeys(wanted) if name not in os.environ]
        for name in unset:
            os.environ[name] = str(self._scratch) if name.endswith("DIR") else "0"
            _say(f"${name} is not set here, and is taken as {os.environ[name]}")
        super().instantiate_classes()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self.config_init["fit"].trainer
        _refuse_unknown_hardware(given)
        self._ranks, self._ranks_are_known = _ranks(given)
        refuse_unexportable(given.strategy, self._ranks if self._ranks_are_known else None)
        options = trainer_options(given, self._scratch) | _STAND_IN
        options |= {"default_root_dir": self._scratch, "plugins": [LightningEnvironment()]}
        # The precisions that hold weights in 16 bits are kept, as they may get a warning.
        if given.precision not in ("bf16-true", "16-true"):
            options["precision"] = "32-true"
        if given.logger is not False:  # A logger of the user's could open a run on a server.
            options["logger"] = CSVLogger(self._scratch)
        try:
            trainer = super(RelitCLI, self).instantiate_trainer(**options)
        except ValueError as error:
            raise RelitError(f"trainer: {error}") from error
        if bar := trainer.progress_bar_callback:
            trainer.callbacks.remove(bar)  # type: ignore[attr-defined]
        return trainer

    def _watching(self, trainer_config: Any) -> AbstractContextManager[None]:
        return nullcontext()  # A check holds no signal, and is never requeued.

    def fit(self, model: LightningModule, datamodule: Any = None, ckpt_path: Any = None) -> None:
        # A run goes on with the revisions of hub data that it began with.
        with revisions.pinning(
            {} if self.config["fit"].start_over else revisions.recorded(self._run)
        ):
            self._check(model, datamodule)

    def _check(self, model: LightningModule, data: Any) -> None:
        config = self.config["fit"]
        _say(f"model: {type(model).__name__}")
        is_readable = not isinstance(data, BaseDataModule) or self._check_splits(model, data)
        with self._noting_problems():
            if is_readable:
                options = {name: config[name] for name in ("load_best", "start_over")}
                options["ckpt_path"] = None if config.ckpt_path == "last" else config.ckpt_path
                outlook = rehearse(
                    self.trainer, model, data, self._run, ranks=self._ranks, **options
                )
                given = self.config_init["fit"].trainer
                if isinstance(given.strategy, ShardedStrategy):
                    given.strategy._layers_of(model, self.trainer, given.precision)
                if not isinstance(data, BaseDataModule):
                    self._read_own_loaders()
                # Only now has the data sized the model's head and its embeddings.
                total = sum(one.numel() for one in model.parameters() if not is_lazy(one))
                _say("", f"parameters: {total:,}", *self._steps(outlook))
        if self._problems:
            raise RelitError(f"fit would refuse: {'; and '.join(dict.fromkeys(self._problems))}")
        _say("", "ready to fit")

    def _check_splits(self, model: LightningModule, data: BaseDataModule) -> bool:
        """Returns whether the data could be read, if only past bad records."""
        surveys: dict[str, Survey] = {}
        bad_lists = []
        for split in data._options.keys(*SPLITS):
            _say("", data._options.label(split))
            # `fit` does not read the data to predict, so its faults are only shown.
            with self._noting_problems(fatal=split != "predict"):
                bad = data.find_bad_records(
                    split, self._sample if data.streaming else None, model=model
                )
                _say(*(f"bad record: {record}" for record in bad), indent=2)
                if bad and split != "predict":
                    bad_lists.append((split, bad))
                view = lenient(data, model, split)
                surveys[split] = found = survey(view, split, self._sample)
                _say(_size(found, len(bad), data.streaming), *found.lines, indent=2)
                if split not in ("train", "predict") and "train" in surveys:
                    _say(_shared(found, surveys["train"], view._task().group_field), indent=2)
                if self._examples:
                    _say(*example_lines(view, split, self._examples), indent=2)
        is_readable = not self._problems
        for split, bad in bad_lists:
            label = data._options.label(split)
            with self._noting_problems():
                if data.bad_records == Policy.STOP:
                    raise RelitError(
                        f"{label} has {len(bad):,} bad record(s), listed above, which "
                        "`bad_records: skip` would leave out"
                    )
                if split in surveys:
                    Policy.SKIP.refuse_mostly_bad(label, len(bad), surveys[split].read, bad[0])
                    if data.mixture and split == "train":
                        refuse_bad_sources(lenient(data, model, split), surveys[split].read)
        if self._problems:  # The steps can still be counted.
            data.bad_records = Policy.LIST  # type: ignore[assignment]
        return is_readable

    def _read_own_loaders(self) -> None:
        """Of a user's own loaders relit knows only the batches, which it draws to see them work."""
        trainer = self.trainer
        validation = trainer.val_dataloaders if trainer.enable_validation else None
        for split, loaders in (("train", trainer.train_dataloader), ("val", validation)):
            combined = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)
            for loader in (one for one in combined.flattened if one is not None):
                _say("", f"the {split} loader")
                limit = None
                if self._sample is not None and sized_len(loader) is None:  # It is a stream.
                    limit = math.ceil(self._sample / (getattr(loader, "batch_size", None) or 1))
                batches = islice(loader, limit)
                first = next(batches, None)
                count = 0 if first is None else 1 + sum(1 for _ in batches)
                _say(f"batches read: {count:,}", indent=2)
                if self._examples and count:
                    _say(f"first batch: {printable(first)}", indent=2)

    def _steps(self, outlook: Outlook) -> Iterator[str]:
        def count(steps: float) -> str:
            return f"{steps:,}" if math.isfinite(steps) else "an unknown number"

        devices = f"{self._ranks} device(s)"
        if not self._ranks_are_known:
            devices += "; give --trainer.devices to count for more"
        batch = f", with a global batch of {outlook.global_batch:,}" if outlook.global_batch else ""
        yield (
            f"steps: {count(outlook.steps)} in all, {count(outlook.steps_per_epoch)} an epoch"
            f"{batch} on {devices}"
        )
        if outlook.finished:
            yield f"{self._run.root} is finished"
        elif outlook.resumes_at is not None:
            yield f"{self._run.root} would resume at step {outlook.resumes_at:,}"

    @contextmanager
    def _noting_problems(self, fatal: bool = True) -> Iterator[None]:
        """One problem must not hide the next, as each would cost another run of the check."""
        try:
            yield
        except RelitError as error:
            if fatal:
                self._problems.append(str(error))
            else:
                _say(f"predict would refuse: {error}", indent=2)


def _refuse_unknown_hardware(trainer: Any) -> None:
    """The stand-in replaces these options, so Lightning never sees a mistake in them."""
    names = {"accelerator": {*AcceleratorRegistry, "gpu"}, "strategy": {*StrategyRegistry}}
    for option, known in names.items():
        if isinstance(given := trainer[option], str) and given not in {*known, "auto"}:
            hint = did_you_mean(given, sorted(known))
            raise RelitError(f"trainer: there is no {option} {given!r}{hint}")
    if trainer.devices in (0, "0", []):
        raise RelitError(f"trainer: devices must name at least one, not {trainer.devices!r}")


def _ranks(trainer: Any) -> tuple[int, bool]:
    """The job's ranks, and whether the config says so; this machine's devices may not be its."""
    devices = trainer.devices
    if isinstance(devices, str) and "," in devices:
        devices = [part for part in devices.split(",") if part.strip()]
    count = len(devices) if isinstance(devices, list) else int(devices) if devices != "auto" else -1
    return max(count, 1) * trainer.num_nodes, count > 0 or trainer.accelerator == "cpu"


def _size(found: Survey, bad: int, streaming: bool) -> str:
    is_sample = streaming and found.read < found.size
    sampled = (
        f"; a sample of {found.read:,} was read, and --all reads the rest" if is_sample else ""
    )
    return f"records: {found.size:,}{sampled}; bad: {bad:,}"


def _shared(found: Survey, train: Survey, group_field: str | None) -> str:
    inputs, groups = found.shared_with(train)
    also = f"; with a {group_field} that is in it: {groups:,}" if groups > inputs else ""
    return f"records that are also in the training data: {inputs:,}{also}"


def _say(*lines: str, indent: int = 0) -> None:
    for line in lines:
        print(" " * indent + printable(line), flush=True)
