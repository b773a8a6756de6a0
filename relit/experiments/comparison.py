"""Runs as the rows of a table: one for each setting, with its seeds, and the best marked."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, TypeVar

from relit.experiments import runs
from relit.experiments.points import Point
from relit.experiments.settings import flattened, read_config
from relit.metrics.directions import best_mode
from relit.run import failure, versions
from relit.run.directory import RunDirectory
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.tasks.named_sets import prefix_of, set_names, split_of

_SEEDS = ("seed_everything", "data.seed", "data.split_seed")
_GLOBAL_BATCH = "global batch"
_VAL_LIMIT = "trainer.limit_val_batches"
_WATCHERS = ("Requeue", "ImageLogger", "GradNormLogger")
# These say where or how a run was started. What the number of devices changes is the global batch.
_INCIDENTAL = re.compile(
    r"trainer\.(default_root_dir|accelerator|devices|num_nodes|log_every_n_steps|enable_\w+)"
    rf"|trainer\.(logger|profiler|callbacks\.({'|'.join(_WATCHERS)}))(\..*)?"
    r"|trainer\.callbacks\..*\.(dirpath|filename|verbose)"
    r"|data\.(predict|num_workers|eval_batch_size|cache_dir|shard_cache_\w+)"
)
_CONDITIONS = ("precision", "gradient_clip_val", "the schedule", "freezing")
_NOT_A_SCORE = re.compile(r".*_(runtime|per_second|samples|steps|skipped_records)")
# The first of these that a row has is its main score.
_MAIN_SCORES = ("accuracy", "f1", "spearman", "bleu", "rougeL", "loss", "val_loss")
_Item = TypeVar("_Item")


@dataclass
class Run:
    directory: RunDirectory
    state: str
    settings: dict[str, Any]
    seeds: dict[str, Any]
    results: dict[str, float]
    file_signatures: dict[str, str | None]

    @classmethod
    def read(cls, run: RunDirectory, state: str) -> "Run":
        described = atomic.read_json(run.finished_with) if run.finished_with.exists() else {}
        versions.check_format(described, run.finished_with)
        settings = _settings(run, described)
        seeds = {name: settings.pop(name, None) for name in _SEEDS}
        if not (settings.get("data.val_fraction") or settings.get("data.test_fraction")):
            seeds["data.split_seed"] = None
        elif seeds["data.split_seed"] is None:
            seeds["data.split_seed"] = seeds["data.seed"]
        stored = atomic.read_json(run.all_results) if state == "finished" else {}
        results = {name: math.nan if value is None else value for name, value in stored.items()}
        return cls(run, state, settings, seeds, results, described.get("file_signatures", {}))


@dataclass
class Row:
    """`settings` has only those that differ between rows."""

    runs: list[Run]
    settings: dict[str, Any]
    best_by: str = ""

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.state == "finished"]

    @property
    def splits(self) -> frozenset[Any]:
        return frozenset(run.seeds["data.split_seed"] for run in self.runs)

    def values(self, metric: str) -> list[float]:
        return [run.results[metric] for run in self.runs if metric in run.results]

    def mean(self, metric: str) -> float | None:
        return fmean(values) if (values := self.values(metric)) else None

    def deviation(self, metric: str) -> float | None:
        """The sample's standard deviation, which one run does not have."""
        if len(values := self.values(metric)) < 2:
            return None
        return stdev(values) if all(map(math.isfinite, values)) else math.nan


@dataclass
class Comparison:
    rows: list[Row]
    columns: list[str]
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, directories: Sequence[RunDirectory]) -> "Comparison":
        queued = runs.in_queue(directories)
        found = [Run.read(run, runs.state(run, queued)) for run in directories]
        _fill_in_global_batches(found)
        _open_mappings(found)
        columns = _differing(found)
        groups = _grouped(found, lambda run: _text([run.settings.get(key) for key in columns]))
        rows = [row for group in groups for row in _rows(group, columns)]
        if _GLOBAL_BATCH in columns and _follows(rows, _GLOBAL_BATCH, columns):
            columns.remove(_GLOBAL_BATCH)
        columns += ["run"] * any("run" in row.settings for row in rows)
        rows.sort(key=lambda row: [_order(row.settings.get(key)) for key in columns])
        return cls(rows, columns, _notes(rows))

    @property
    def results(self) -> list[str]:
        names = dict.fromkeys(name for row in self.rows for run in row.runs for name in run.results)
        return sorted(names, key=lambda name: (name[:5] != "eval_", name[:5] != "test_"))

    @property
    def scores(self) -> list[str]:
        """The results of validation and test, without timings and counts."""
        evaluated = [name for name in self.results if not name.startswith("train_")]
        scores = [name for name in evaluated if not _NOT_A_SCORE.fullmatch(name)]
        return scores or [name for name in self.results if name == "train_loss"]

    def mark_best(self, metric: str | None, mode: str | None, per: Sequence[str]) -> None:
        """Rows compete only if one metric was measured on the same validation records."""

        def contest(row: Row) -> tuple[str | None, str]:
            name, settings = metric or _main_score(row), row.runs[0].settings
            keys = [*per, "data.val", "data.val_fraction", _VAL_LIMIT]
            keys += ["data.train"] * bool(settings.get("data.val_fraction"))
            keys += ["model"] * ("loss" in (name or ""))  # Each task has a loss of its own.
            sources = [key for key in keys if key in ("data.val", "data.train")]
            chosen = {k: v for k, v in settings.items() if k in keys or _is_beneath(k, sources)}
            splits = sorted(map(str, row.splits)) if settings.get("data.val_fraction") else None
            return name, _text([chosen, splits])

        contests = _grouped([row for row in self.rows if row.finished], contest)
        marked: dict[str, None] = {}
        for rivals in contests:
            if (name := contest(rivals[0])[0]) is None or len(rivals) < 2:
                continue
            direction = mode or best_mode(name)
            if direction is None:
                raise RelitError(f"relit does not know which way {name} improves; add --mode")
            means = [(row, row.mean(name)) for row in rivals]
            finite = [
                (row, mean) for row, mean in means if mean is not None and math.isfinite(mean)
            ]
            best = (min if direction == "min" else max)((mean for _, mean in finite), default=None)
            for row in (row for row, mean in finite if mean == best):
                row.best_by = name
                marked[f"{'lowest' if direction == 'min' else 'highest'} mean {name}"] = None
        scope = f" for each {' and '.join(per)}" if per else ""
        if len(contests) > 1 and not per:
            scope = " among rows with the same validation records and metric"
        if marked:
            so_far = " so far" * any(len(row.finished) < len(row.runs) for row in self.rows)
            self.notes.insert(0, f"* marks the {' or '.join(marked)}{scope}{so_far}.")
        elif sum(map(len, contests)) > 1:
            self.notes.insert(0, "No best is marked, as no two rows share a validation score.")


def _settings(run: RunDirectory, described: dict[str, Any]) -> dict[str, Any]:
    if config := next(filter(Path.exists, (run.config, Point(run.root).config)), None):
        settings = flattened(read_config(config)) | {"started from": "a config"}
        callbacks = settings.get("trainer.callbacks") or []
        names = [callbacks] if isinstance(callbacks, str) else callbacks
        settings["trainer.callbacks"] = [name for name in names if name not in _WATCHERS]
    elif described:
        settings = _settings_from_python(described)
    else:
        settings = {}
    if batch := described.get("batches", {}).get(_GLOBAL_BATCH):
        settings[_GLOBAL_BATCH] = batch
    if settings and settings.get(_VAL_LIMIT) in (None, 1):  # 1 is one batch, and 1.0 is all.
        settings[_VAL_LIMIT] = "1 batch" if isinstance(settings.get(_VAL_LIMIT), int) else None
    return {key: value for key, value in settings.items() if not _INCIDENTAL.fullmatch(key)}


def _settings_from_python(described: dict[str, Any]) -> dict[str, Any]:
    """A run that `relit.fit` made has no config, but records the main settings as it finishes."""
    settings = flattened(described["settings"] | {"trainer": described["limits"]})
    settings = {"model": settings.pop("model.class"), **settings}
    if isinstance(seed := settings.get("data.seed"), str):
        seeds = map(int, seed.split(" with split_seed "))
        settings["data.seed"], settings["data.split_seed"] = seeds
    if settings["trainer.max_time"] == -1:  # A config has null for it.
        settings["trainer.max_time"] = None
    settings[_VAL_LIMIT] = described.get("evaluation_limits", {}).get("val")
    conditions = described.get("conditions", {})
    settings |= {name: conditions[name] for name in _CONDITIONS if name in conditions}
    return settings | {"load_best": described["load_best"], "started from": "Python"}


def _fill_in_global_batches(found: list[Run]) -> None:
    """A run records it only as it finishes. Until then, it joins the others of its setting."""

    def others(run: Run) -> str:
        return _text({key: value for key, value in run.settings.items() if key != _GLOBAL_BATCH})

    for group in _grouped(found, others):
        if known := [run.settings[_GLOBAL_BATCH] for run in group if _GLOBAL_BATCH in run.settings]:
            for run in group:
                run.settings.setdefault(_GLOBAL_BATCH, known[0])


def _open_mappings(found: list[Run]) -> None:
    """An option that is a mapping wherever it occurs gives a setting for each of its entries."""
    waiting = list(dict.fromkeys(key for run in found for key in run.settings))
    while waiting:
        key = waiting.pop(0)
        holders = [run.settings for run in found if key in run.settings]
        if all(isinstance(settings[key], dict) for settings in holders):
            names = dict.fromkeys(name for settings in holders for name in settings[key])
            for settings in holders:
                entries = settings.pop(key)
                settings |= {f"{key}.{name}": entries.get(name, "unset") for name in names}
            waiting += [f"{key}.{name}" for name in names]


def _differing(found: list[Run]) -> list[str]:
    """An option that only one class or version of relit has is no difference in itself."""
    values: dict[str, set[str]] = defaultdict(set)
    for run in found:
        for key, value in run.settings.items():
            values[key].add(_text(value))
    keys = [key for key in values if len(values[key]) > 1]
    return sorted(keys, key=lambda key: [not _is_beneath(key, [s]) for s in ("model", "data")])


def _rows(group: list[Run], columns: list[str]) -> list[Row]:
    """Runs are averaged only if their seeds tell them apart. Otherwise their folders must."""
    settings = {key: run.settings[key] for run in group for key in columns if key in run.settings}
    are_known = all(run.settings for run in group)
    if are_known and len({_text(run.seeds) for run in group}) == len(group):
        return [Row(group, settings)]
    apart = _grouped(group, lambda run: run.directory.root.parent)
    if not are_known or any(len({_text(r.seeds) for r in some}) < len(some) for some in apart):
        return [Row([run], settings | {"run": str(run.directory.root)}) for run in group]
    folders = [one[0].directory.root.parent if one[1:] else one[0].directory.root for one in apart]
    return [Row(some, settings | {"run": str(at)}) for some, at in zip(apart, folders, strict=True)]


def _follows(rows: list[Row], key: str, columns: list[str]) -> bool:
    """Whether the rows differ without this column."""
    others = [other for other in columns if other != key]
    return len({_text([row.settings.get(k) for k in (*others, "run")]) for row in rows}) == len(
        rows
    )


def _notes(rows: list[Row]) -> list[str]:
    notes = []
    if any(len(row.splits) > 1 for row in rows):
        notes.append("Some rows average over different held-out records; see data.split_seed.")
    if touched := _touched_data([run for row in rows for run in row.finished]):
        notes.append(
            f"The files of {' and '.join(touched)} were changed or copied between runs, "
            "which may therefore have read different data."
        )
    unfinished = [run for row in rows for run in row.runs if run.state != "finished"]
    for group in _grouped(unfinished, lambda run: (run.state, failure.cause(run.directory))):
        state, cause = group[0].state, failure.cause(group[0].directory)
        names = ", ".join(str(run.directory.root) for run in group[:3])
        names += f" and {len(group) - 3} more" if group[3:] else ""
        notes.append(f"Left out, as {state}: {names}" + (f": {cause}" if cause else "."))
    return notes


def _touched_data(finished: list[Run]) -> list[str]:
    """The options under which runs name the same files, but found them in different states."""
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for run in finished:
        for key, signature in run.file_signatures.items():
            option = f"data.{split_of(key)}"
            source = {k: v for k, v in run.settings.items() if _is_beneath(k, [option])}
            if signature:
                seen[f"data.{key}", _text(source)].add(signature)
    return sorted({option for (option, _), signatures in seen.items() if len(signatures) > 1})


def _main_score(row: Row) -> str | None:
    """With named validation sets, it is the first set's."""
    results = row.finished[0].results
    prefix = prefix_of("eval", next(iter(set_names(results)), ""))
    names = [name for score in _MAIN_SCORES if (name := f"{prefix}_{score}") in results]
    if f"{prefix}_perplexity" in results:  # A language model's accuracy is only of next tokens.
        names = [name for name in names if name != f"{prefix}_accuracy"]
    return next(iter(names), None)


def _is_beneath(key: str, sections: Iterable[str]) -> bool:
    return any(key == one or key.startswith(f"{one}.") for one in sections)


def _grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _text(value: Any) -> str:
    """Equal values have equal texts, whatever the order of their keys, and 1.0 is 1."""
    as_floats = json.loads(json.dumps(versions.plain(value)), parse_int=float)
    return json.dumps(as_floats, sort_keys=True)


def _order(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (math.inf, str(value))
