"""The command line of `relit sweep`. It reads each point's options as `relit fit` would."""

import argparse
import copy
import shlex
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from relit.cli import RelitCLI
from relit.commands.console import one_line
from relit.commands.folders import expanded
from relit.experiments import grid
from relit.experiments.job_array import Submission
from relit.experiments.points import Request, refuse_repeats
from relit.experiments.settings import flattened
from relit.experiments.sweep import Sweep
from relit.run.directory import RunDirectory
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.workflow.description import SPLITS, local_signature

_SEEDS = ("seed_everything", "data.seed", "data.init_args.seed")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "relit sweep",
        usage="relit sweep --config FILE [fit's options] [--grid OPTION=A,B]... [--seeds N] "
        "[--slurm [SCRIPT]]",
        description="Make a run for each combination and seed beneath trainer.default_root_dir. "
        "The same command again does only what is unfinished.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--grid", metavar="OPTION=A,B", help="Values for any option of fit, config included.")
    add("--seeds", metavar="N", help="A count of seeds from 0, or a list such as 13,42.")
    add(
        "--slurm",
        nargs="?",
        type=Path,
        const=Path(str(files("relit.configs"))) / "slurm.sbatch",
        metavar="SCRIPT",
        help="Submit one job array, with the shipped slurm.sbatch or your copy of it.",
    )
    add(
        "--sbatch",
        action="append",
        default=[],
        metavar="OPTIONS",
        help="Options for sbatch, as in '--gpus-per-node=1 --time=2:00:00'.",
    )
    add("--max_parallel", type=int, metavar="N", help="The most tasks of the array to run at once.")
    add("--dry_run", action="store_true", help="Check the options and list the runs; start none.")
    return parser


def main(arguments: list[str], environment: Mapping[str, str]) -> None:
    """`environment` is for the runs, and is free of what this process has set for itself."""
    parser = _parser()
    options, rest = parser.parse_known_args(_with_grids_marked(arguments))
    for_fit = [grid.Axis.parse(one[8:]) if one.startswith("--grid:=") else one for one in rest]
    keys = {one.key for one in for_fit if isinstance(one, grid.Axis)}
    seeds = None if options.seeds is None else grid.parse_seeds(options.seeds)
    if not keys and seeds is None:
        raise RelitError("a sweep needs --grid or --seeds; see relit sweep --help")
    if seeds and not keys.isdisjoint(_SEEDS):
        raise RelitError("--seeds sets seed_everything and data.seed, so --grid cannot vary them")
    submission = _submission(options)
    sweep = Sweep(*_requests(grid.settings(for_fit), seeds), environment)
    if options.dry_run:
        sweep.show()
    elif submission:
        sweep.submit(submission)
    else:
        sweep.run_in_turn()


def _with_grids_marked(arguments: list[str]) -> list[str]:
    """argparse would lose a grid's place among fit's options, and take sbatch's for its own."""
    marked, rest, is_in_grid = [], iter(arguments), False
    for argument in rest:
        name, has_value, value = argument.partition("=")
        if name in ("--grid", "--sbatch"):
            value = value if has_value else next(rest, "")
            argument = f"--grid:={value}" if name == "--grid" else f"--sbatch={value}"
        elif is_in_grid and not argument.startswith("-"):  # One --grid may have several axes.
            argument = f"--grid:={argument}"
        is_in_grid = argument.startswith("--grid:=")
        marked.append(argument)
    return marked


def _submission(options: argparse.Namespace) -> Submission | None:
    if options.slurm is None:
        if options.sbatch or options.max_parallel is not None:
            raise RelitError("--sbatch and --max_parallel need --slurm")
        return None
    if options.max_parallel is not None and options.max_parallel < 1:
        raise RelitError("--max_parallel must be at least 1")
    try:
        words = [word for text in options.sbatch for word in shlex.split(text)]
    except ValueError as error:
        raise RelitError(f"--sbatch: {error}") from error
    return Submission(options.slurm, words, options.max_parallel)


class _Reader(RelitCLI):
    """It resolves and checks the options of `relit fit`, and builds nothing."""

    def parse_arguments(self, parser: Any, args: Any) -> None:
        # Lightning warns when it is given arguments although the process has some of its own.
        self.config = parser.parse_args(args)

    def _set_seed(self) -> None: ...

    def instantiate_classes(self) -> None: ...

    def _run_subcommand(self, subcommand: str) -> None: ...

    @classmethod
    def resolved(cls, setting: grid.Setting) -> dict[str, Any]:
        try:
            reader = cls(["fit", *setting.arguments])
        except argparse.ArgumentError as error:
            if not setting.values or (message := one_line(error)) is None:
                raise
            raise argparse.ArgumentError(None, f"with {setting}: {message}") from None
        return yaml.safe_load(reader._parser("fit").dump(reader.config["fit"], skip_unset=False))


def _requests(
    settings: list[grid.Setting], seeds: list[int] | None
) -> tuple[Path, list[Request], bool]:
    """The sweep's folder, its runs, and whether they start over."""
    configs = [_Reader.resolved(setting) for setting in settings]
    start_over = True in [config.pop("start_over") for config in configs]
    folders = (expanded(config["trainer"]["default_root_dir"] or ".") for config in configs)
    roots = list(dict.fromkeys(RunDirectory(folder).root for folder in folders))
    if len(roots) > 1:
        raise RelitError(
            f"the points have different run directories ({', '.join(map(str, roots))}); "
            "add --trainer.default_root_dir after the configs, to name the sweep's folder"
        )
    flats = list(map(flattened, configs))
    for flat in flats:
        _refuse_unfit_options(flat)
    if seeds and any("data.seed" in flat and "data.split_seed" not in flat for flat in flats):
        log.warning("the DataModule has no split_seed; if its seed decides a split, that changes")
    each = list(zip(settings, configs, _file_signatures(flats), strict=True))
    if seeds is None:
        requests = [Request(one, c["seed_everything"], c, local) for one, c, local in each]
    else:  # Each setting gets its first seed before any gets a second, so that a table comes early.
        requests = [Request(one, s, _seeded(c, s), local) for s in seeds for one, c, local in each]
    refuse_repeats(requests)
    return roots[0], requests, start_over


def _file_signatures(flats: list[dict[str, Any]]) -> list[dict[str, str]]:
    """Settings mostly share their data, which may be many files, so each source is listed once."""
    sources = [{split: flat.get(f"data.{split}") for split in SPLITS} for flat in flats]
    distinct = {repr(source): source for splits in sources for source in splits.values()}
    known = {text: local_signature(source) for text, source in distinct.items()}
    return [{k: now for k, v in splits.items() if (now := known[repr(v)])} for splits in sources]


def _seeded(config: dict[str, Any], seed: int) -> dict[str, Any]:
    config = copy.deepcopy(config) | {"seed_everything": seed}
    data = (config.get("data") or {}).get("init_args") or {}
    if "seed" in data:
        if data.get("split_seed", 0) is None:
            data["split_seed"] = data["seed"]
        data["seed"] = seed
    return config


def _refuse_unfit_options(flat: dict[str, Any]) -> None:
    if flat["trainer.fast_dev_run"]:
        raise RelitError("trainer.fast_dev_run finishes no run; try it with relit fit")
    for key, value in flat.items():
        is_checkpoints = key.startswith("trainer.callbacks.") and key.endswith(".dirpath")
        is_wandb_run = key.startswith("trainer.logger.") and key.endswith(".id")
        if (is_checkpoints or is_wandb_run) and value and "$" not in str(value):
            raise RelitError(f"all runs would share {key} ({value}); leave it out of the config")
