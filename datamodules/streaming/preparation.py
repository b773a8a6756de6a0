"""From a DataModule's sources to its streams, with no record tokenised."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from relit.run import versions
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.interruption import between_pieces, interruptible
from relit.runtime.progress import Progress, advanced
from relit.runtime.seeds import digest

from ..pipeline.cache import Cache
from ..pipeline.checking import Outcome, checked
from ..pipeline.description import DataOptions, Task
from ..pipeline.preparation import CARVED, Preparation, Prepared
from ..sources.faults import BadRecord
from ..sources.files import is_http, is_url
from ..sources.naming import Naming
from . import shard_cache, splits
from .manifest import ShardCounter
from .order import Share, StreamPlan
from .reading import Stream, scan
from .shards import Shard


def check_options(options: DataOptions, streaming: bool) -> None:
    for name in ("mixture", "epoch_size"):
        if getattr(options, name) is not None and not streaming:
            raise RelitError(f"{name} needs streaming: true")
    for name in ("epoch_size", "shuffle_window", "shard_cache_gb"):
        if (value := getattr(options, name)) is not None and not 0 < value < float("inf"):
            raise RelitError(f"{name} must be above 0, not {value}")
    if options.mixture is None:
        return
    if not any(options.mixture.values()) or not all(
        0 <= w < np.inf for w in options.mixture.values()
    ):
        raise RelitError(
            f"mixture needs weights of at least 0, not all 0, but is {options.mixture}"
        )
    if options.epoch_size is None:
        raise RelitError("a mixture has no end of its own; set epoch_size to a number of records")
    if not isinstance(options.train, str | Path | None):
        raise RelitError("with a mixture, train is the folder or URL that holds its sources")


class StreamPreparation(Preparation):
    def __init__(self, options: DataOptions, task: Task, cache: Cache) -> None:
        super().__init__(options, task, cache)
        given = options.shard_cache_dir
        folder = Path(given).expanduser() if given else shard_cache.default_folder()
        self._shard_cache = shard_cache.ShardCache(folder, int(options.shard_cache_gb * 10**9))
        self._remembered = cache.folder / "shards"
        self._carved: list[splits.Carved] | None = None

    def records(self, split: str) -> Prepared:
        if self.task.code_key:
            raise RelitError(
                f"{self.task.name}.configure_task asks for all {split} records, which a stream "
                "does not have; give what it draws from them as an option, or turn streaming off"
            )
        raise RelitError(
            f"a stream needs a ready tokenizer, but {self.task.name} would build one from all "
            f"of the {split} data; give the module `tokenizer`, or turn streaming off"
        )

    def examples(self, split: str) -> Prepared:
        options, stream = self.options, self.stream(split)
        hashes = [[s.shard.content_hashes for s in shares] for shares in stream.plan.sources]
        identity: dict[str, Any] = {
            "manifest": digest([[list(one.values()) for one in source] for source in hashes]),
            "shards": {path: h for source in hashes for one in source for path, h in one.items()},
        }
        if split == "train":
            weights = stream.plan.weights
            identity |= {
                # A stream is not hashed once parsed, so these stand for how it is read.
                "columns": versions.plain(sorted((options.columns or {}).items())),
                "quoting": options.quoting,
                **versions.plain(self.task.parse_settings()),
                "mixture": [float(weight / sum(weights)) for weight in weights],
                "epoch_size": options.epoch_size,
            }
        if split == "train" or options.fraction(split):
            identity |= {name: getattr(options, name) for name in ("val_fraction", "test_fraction")}
        if split != "train" and self.task.unique_field:
            stream = replace(stream, bad_by_position=self._duplicates(stream, split, identity))
        identity |= self.task.example_settings() | self._vocabulary_identity()
        return Prepared(stream, identity)

    def stream(self, split: str) -> Stream:
        options = self.options
        if split == "train" or options.fraction(split):
            side = CARVED.index(split)
            sources = [[shares[side] for shares in carved] for carved in self._training_sources()]
            naming = self._naming("train")
        else:
            sources = [[Share(s, s.rows) for s in self._shards(options.source(split), split)]]
            naming = self._naming(split)
        sources = [[share for share in shares if share.count] for shares in sources]
        if split != "train":
            plan = StreamPlan([[share for shares in sources for share in shares]])
        else:
            names, weights = zip(*self._weights().items(), strict=True)
            window, size = options.shuffle_window, options.epoch_size
            plan = StreamPlan(sources, options.seed, window, weights, size, names)
        if not all(plan.sources):
            cause = "lower the fractions" if split == "train" else f"raise {split}_fraction"
            raise RelitError(f"{options.label(split)} is empty once it is split; {cause}")
        return Stream(plan, naming, self._shard_cache)

    def _weights(self) -> dict[str | None, Fraction]:
        """By the source's name, sorted so that the order of a config's lines changes nothing."""
        mixture = self.options.mixture
        if mixture is None:
            return {None: Fraction(1)}
        return {name: Fraction(str(mixture[name])) for name in sorted(mixture) if mixture[name]}

    def _training_sources(self) -> list[splits.Carved]:
        if self._carved is None:
            sources = training_sources(self.options).values()
            self._carved = [self._split(self._shards(source, "train")) for source in sources]
        return self._carved

    def _shards(self, source: Any, split: str) -> list[Shard]:
        options = self.options
        reading = self.task.read_options(options, split)
        counter = ShardCounter(reading, self._remembered, self._cache.signalled, self._shard_cache)
        shards = counter.shards(self.task.locate(source, split), split)
        for shard in shards:
            if shard.first_fault is not None:
                options.policy.admit(shard.first_fault)
        if not any(shard.rows for shard in shards):
            mixed = options.mixture and split == "train"
            raise RelitError(f"{source if mixed else options.label(split)} has no records")
        return shards

    def _naming(self, split: str) -> Naming:
        return Naming(self.task.read_options(self.options, split))

    def _split(self, shards: list[Shard]) -> splits.Carved:
        options = self.options
        fractions = [options.val_fraction, options.test_fraction]
        if self.task.group_field is None or not any(fractions):
            return splits.by_position(shards, fractions, options.split_seed)
        progress = Progress("splitting the train stream: record", sum(s.rows for s in shards))
        with interruptible(self._cache.signalled, progress):
            sides = [self._sides(shard, fractions, progress) for shard in shards]
        return list(map(splits.by_saved_sides, shards, sides))

    def _sides(self, shard: Shard, fractions: list[float], progress: Progress) -> Path:
        """Read a shard once to see which group, and so which split, each record belongs to."""
        task, seed = self.task, self.options.split_seed
        path = self._remembered / f"{self._key(shard.key, fractions)}.sides"
        if not (path.exists() and path.stat().st_size == shard.rows):
            records = scan(Share(shard, shard.rows), self._naming("train"), self._shard_cache)
            outcomes = checked(records, task.parser("train"), None, task.group_field)
            # A record with no group stays in the training stream, which deals with it in turn.
            sides = bytes(
                splits.side_of(row["group"], fractions, seed) if isinstance(row, dict) else 0
                for row in self._watched(outcomes, progress)
            )
            atomic.write_bytes(path, sides)
            advanced(cached=True)
        return path

    def _duplicates(
        self, stream: Stream, split: str, identity: dict[str, Any]
    ) -> dict[int, BadRecord]:
        """Predictions are filed by id, so outside training a record that repeats one is bad."""
        task, path = self.task, self._remembered / f"{self._key(split, identity)}.unique"
        found = None
        with suppress(FileNotFoundError, ValueError):
            found = atomic.read_json(path)
        # Inside an `except`, a bad record would have an I/O error as its context, and pass for one.
        if found is None:
            progress = Progress(f"checking the ids of the {split} stream: record", len(stream))
            outcomes = checked(stream.in_input_order(), task.parser(split), task.unique_field, None)
            with interruptible(self._cache.signalled, progress):
                numbered = enumerate(self._watched(outcomes, progress))
                found = [[at, r.origin, r.cause] for at, r in numbered if isinstance(r, BadRecord)]
            atomic.write_json(path, found)
        bad = {position: BadRecord(origin, cause) for position, origin, cause in found}
        for record in bad.values():
            self.options.policy.admit(record)
        return bad

    def _key(self, *what: Any) -> str:
        options, task = self.options, self.task
        reading = [options.columns, options.quoting, task.parse_settings()]
        return digest([task.name, task.code_key, options.split_seed, versions.plain(reading), what])

    def _watched(self, outcomes: Iterator[Outcome], progress: Progress) -> Iterator[Outcome]:
        for outcome in progress.over(outcomes):
            between_pieces()
            if isinstance(outcome, BadRecord):
                self.options.policy.admit(outcome)
            yield outcome


def training_sources(options: DataOptions) -> dict[str | None, Any]:
    """A mixture's sources by name, or else `train` alone."""
    if options.mixture is None:
        return {None: options.train}
    names = sorted(name for name, weight in options.mixture.items() if weight)
    return {name: _within(options.train, name) for name in names}


def _within(root: str | Path, name: str) -> str | Path:
    if is_url(name) or name.startswith(("/", "~")):
        return name
    if not is_url(str(root)):
        return Path(root, name)
    # Over HTTP, only the final slash tells a folder from a file.
    is_folder = is_http(str(root)) and "." not in name.rpartition("/")[2] and name[-1] != "/"
    return f"{str(root).rstrip('/')}/{name}{'/' if is_folder else ''}"
