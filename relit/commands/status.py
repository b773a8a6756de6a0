"""`relit status`: how far runs have come. It only reads, and imports no torch."""

import argparse
from collections import Counter
from collections.abc import Collection
from datetime import datetime, timedelta
from pathlib import Path

from relit.experiments import runs
from relit.experiments.tables import aligned
from relit.run import failure, versions
from relit.run.directory import RunDirectory
from relit.run.history import read_series
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.literal import in_terminal

_LISTED = ("step", "restarts", "updated")
_NOT_SHOWN = ("runtime", "per_second")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("relit status", description="Show how far runs have come.")
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="DIR", help="Runs, sweeps, or folders of them."
    )
    folders = parser.parse_args(argv).folders
    found = runs.find_runs(folders)
    queued = runs.in_queue(found)
    if len(found) == 1 and found[0].root in (folders[0], folders[0].parent):
        print(aligned(list(_facts(found[0], runs.state(found[0], queued)).items())))
    else:
        _list(found, queued)


def _list(found: list[RunDirectory], queued: Collection[Path]) -> None:
    """A line for each run, then the causes of failures and a tally."""
    lines, causes, states = [["run", "state", *_LISTED]], [], []
    for run in found:
        try:
            state = runs.state(run, queued)
            facts = _facts(run, state)
        except RelitError as error:  # One damaged run must not hide the others.
            state, facts = "unreadable", {"cause": str(error)}
        states.append(state)
        lines.append([str(run.root), state, *(facts.get(name, "") for name in _LISTED)])
        if "cause" in facts:
            causes.append(in_terminal(f"{run.root}: {facts['cause']}"))
    tally = ", ".join(f"{count} {state}" for state, count in Counter(states).items())
    print(aligned(lines), "", *causes, tally, sep="\n")


def _facts(run: RunDirectory, state: str) -> dict[str, str]:
    progress = atomic.read_json(run.progress) if run.progress.exists() else {}
    versions.check_format(progress, run.progress)
    latest = {name: points[-1] for name, points in read_series(run.metrics).items()}
    latest.pop("epoch", None)
    saved, total = progress.get("saved_step", 0), progress.get("total_steps")
    step = max(saved, latest.pop("step", (0, 0))[0])
    facts = _state(run, state) | {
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
    if state == "finished":
        for name, value in atomic.read_json(run.all_results).items():
            shown[name] = "not finite" if value is None else f"{value:.5g}"
    for name, text in shown.items():
        if not (name.endswith(_NOT_SHOWN) or name.startswith("grad_norm_")):
            facts.setdefault(name, text)
    return facts


def _state(run: RunDirectory, state: str) -> dict[str, str]:
    if state == "running":
        return {"state": f"running ({run.owner()})"}
    if state == "failed":
        return {"state": state, "cause": failure.cause(run) or ""}
    return {"state": "stopped; run the same command to resume" if state == "stopped" else state}
