"""`relit status`: how far a run has come. It only reads, and imports no torch."""

import argparse
from datetime import datetime, timedelta
from pathlib import Path

from relit.run import failure, versions
from relit.run.directory import RunDirectory
from relit.run.history import read_series
from relit.runtime import atomic
from relit.runtime.errors import RelitError

_NOT_SHOWN = ("runtime", "per_second")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("relit status", description="Show how far a run has come.")
    parser.add_argument("run_dir", type=Path, help="the run's trainer.default_root_dir")
    run = RunDirectory(parser.parse_args(argv).run_dir)
    facts = _facts(run)
    width = max(map(len, facts)) + 2
    for name, value in facts.items():
        print(f"{name:{width}}{value}")


def _facts(run: RunDirectory) -> dict[str, str]:
    cause = failure.cause(run)
    if not (run.lock.exists() or run.progress.exists() or run.finished or cause):
        raise RelitError(f"there is no run in {run.root}; give its trainer.default_root_dir")
    progress = atomic.read_json(run.progress) if run.progress.exists() else {}
    versions.check_format(progress, run.progress)
    latest = {name: points[-1] for name, points in read_series(run.metrics).items()}
    latest.pop("epoch", None)
    saved, total = progress.get("saved_step", 0), progress.get("total_steps")
    step = max(saved, latest.pop("step", (0, 0))[0])
    facts = _state(run, cause) | {
        "step": f"{step:,}" + (f" of {total:,}" if total else ""),
        "restarts": str(progress.get("restarts", 0)),
        "checkpoint": "none",
    }
    if saved:
        spent = timedelta(seconds=round(progress["seconds"]))
        facts["checkpoint"] = f"step {saved:,}, after {spent} of training"
    if written := [path.stat().st_mtime for path in (run.progress, run.metrics) if path.exists()]:
        facts["updated"] = f"{datetime.fromtimestamp(max(written)):%Y-%m-%d %H:%M:%S}"
    shown = {
        name: f"{value:.5g}" + (f" (step {at:,})" if at != step else "")
        for name, (at, value) in latest.items()
    }
    if run.finished:
        for name, value in atomic.read_json(run.all_results).items():
            shown[name] = "not finite" if value is None else f"{value:.5g}"
    for name, text in shown.items():
        if not (name.endswith(_NOT_SHOWN) or name.startswith("grad_norm_")):
            facts.setdefault(name, text)
    return facts


def _state(run: RunDirectory, cause: str | None) -> dict[str, str]:
    if (owner := run.owner()) is not None:
        return {"state": f"running ({owner})"}
    if run.finished:
        return {"state": "finished"}
    if cause is not None:
        return {"state": "failed", "cause": cause}
    return {"state": "stopped; run the same command to resume"}
