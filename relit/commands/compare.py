"""`relit compare`: several runs as one table. It imports no torch."""

import argparse
import math
import shutil
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from relit.commands.suggestions import did_you_mean
from relit.experiments import tables
from relit.experiments.comparison import Comparison
from relit.experiments.runs import find_runs
from relit.runtime import atomic
from relit.runtime.errors import RelitError

_PRINTED = Path("-")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "relit compare",
        description="Show the settings in which runs differ, and each metric's mean and standard "
        "deviation over seeds, and mark the best by validation.",
    )
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="Runs, sweeps, or folders of them.")
    add("--metrics", type=_listed, metavar="A,B", help="Results to show, as in '*_f1,train_loss'.")
    add("--by", metavar="METRIC", help="The validation metric that decides the best.")
    add("--mode", choices=("min", "max"), help="Which way that metric improves, if it is your own.")
    add("--per", type=_listed, default=[], metavar="SETTING", help="Mark a best for each value.")
    add("--csv", type=Path, metavar="FILE", help="Write the table as CSV; - prints it.")
    add("--markdown", type=Path, metavar="FILE", help="Write it as Markdown; - prints it.")
    add("--curves", type=Path, metavar="FILE.png", help="Draw the runs' curves over each other.")
    return parser


def main(argv: list[str]) -> None:
    options = _parser().parse_intermixed_args(argv)
    outputs = [path for path in (options.csv, options.markdown, options.curves) if path]
    _check_options(options, outputs)
    comparison = Comparison.of(find_runs(options.folders))
    _require(options.per, [key for row in comparison.rows for key in row.runs[0].settings], "--per")
    if comparison.results:
        _require([*filter(None, [options.by])], comparison.results, "--by")
        _require(options.metrics or [], comparison.results, "--metrics")
    comparison.mark_best(options.by, options.mode, options.per)
    metrics = comparison.scores
    if options.metrics:
        named = (n for one in options.metrics for n in comparison.results if fnmatchcase(n, one))
        metrics = list(dict.fromkeys(named))

    if _PRINTED not in outputs:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf
        print(tables.as_text(comparison, metrics, width), end="")
    for path, written in ((options.csv, tables.as_csv), (options.markdown, tables.as_markdown)):
        if path == _PRINTED:
            print(written(comparison, metrics), end="")
        elif path:
            atomic.write_text(path, written(comparison, metrics))
    if options.curves:
        tables.draw(comparison, options.curves)


def _listed(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _check_options(options: argparse.Namespace, outputs: list[Path]) -> None:
    if options.by and not options.by.startswith("eval_"):
        raise RelitError(
            f"--by takes a validation metric, which starts with eval_, and not {options.by}; "
            "a test score that was used to choose is no longer a fair estimate"
        )
    if options.mode and not options.by:
        raise RelitError("--mode needs --by")
    if options.curves and options.curves.suffix.lower() != ".png":
        raise RelitError(f"--curves writes a PNG file, so {options.curves} must end in .png")
    if len(set(outputs)) < len(outputs):
        raise RelitError("--csv, --markdown and --curves each need a file of their own")
    for path in outputs:
        if path != _PRINTED and not tables.is_replaceable(path):
            raise RelitError(f"relit compare did not write {path}, and will not replace it")


def _require(patterns: list[str], known: Iterable[str], option: str) -> None:
    names = list(dict.fromkeys(known))
    for one in patterns:
        if not (
            one in names or (option == "--metrics" and any(fnmatchcase(n, one) for n in names))
        ):
            raise RelitError(f"{option}: no run has {one}{did_you_mean(one, names)}")
