"""From a DataModule's sources to its streams, with no record tokenised."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from relit.run import versions
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.seeds import digest

from ..pipeline.cache import Cache, Interrupted
from ..pipeline.checking import checked
from ..pipeline.description import DataOptions, Task
from ..pipeline.preparation import CARVED, Preparation, Prepared
from ..sources.files import is_http, is_url
from ..sources.reading import Naming
from . import shard_cache, splits
from .manifest import Surveyor
from .order import Plan, Share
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
        self._carved: list[splits.Carved] | None = None

    def records(self, split: str) -> Prepared:
        raise RelitError(
            f"a stream needs a ready tokenizer, but {self._task.name} would build one from all "
            f"of the {split} data; give the module `tokenizer`, or turn streaming off"
        )

    def examples(self, split: str) -> Prepared:
        options, stream = self._options, self.stream(split)
        shards = [[share.shard for share in shares] for shares in stream.plan.sources]
        identity: dict[str, Any] = {
            "manifest": digest([[list(s.marks.values()) for s in source] for source in shards]),
            "shards": {p: mark for source in shards for s in source for p, mark in s.marks.items()},
        }
        if split == "train":
            weights = stream.plan.weights
            identity |= {
                # A stream is not hashed once parsed, so these stand for how it is read.
                "columns": sorted(map(list, (options.columns or {}).items())),
                **versions.plain(self._task.parse_settings()),
                "mixture": [float(weight / sum(weights)) for weight in weights],
                "epoch_size": options.epoch_size,
            }
        if split == "train" or options.fraction(split):
            identity |= {name: getattr(options, name) for name in ("val_fraction", "test_fraction")}
        if split != "train" and self._task.unique_field:
            self._refuse_duplicates(stream, split, identity)
        identity |= self._task.example_settings()
        if self._task.tokenizer is not None:
            identity["vocabulary"] = digest(self._task.tokenizer.get_vocab())
        return Prepared(stream, identity)

    def stream(self, split: str) -> Stream:
        options = self._options
        if split == "train" or options.fraction(split):
            side = CARVED.index(split)
            sources = [[shares[side] for shares in carved] for carved in self._training_sources()]
            naming = self._naming("train")
        else:
            sources = [[Share(s, s.rows) for s in self._shards(getattr(options, split), split)]]
            naming = self._naming(split)
        sources = [[share for share in shares if share.count] for shares in sources]
        if split != "train":
            plan = Plan([[share for shares in sources for share in shares]])
        else:
            weights = list(self._weights().values())
            plan = Plan(sources, options.seed, options.shuffle_window, weights, options.epoch_size)
        if not all(plan.sources):
            cause = "lower the fractions" if split == "train" else f"raise {split}_fraction"
            raise RelitError(f"{options.label(split)} is empty once it is split; {cause}")
        return Stream(plan, naming, self._shard_cache)

    def _weights(self) -> dict[str | None, Fraction]:
        """By the source's name, sorted so that the order of a config's lines changes nothing."""
        mixture = self._options.mixture
        if mixture is None:
            return {None: Fraction(1)}
        return {name: Fraction(str(mixture[name])) for name in sorted(mixture) if mixture[name]}

    def _training_sources(self) -> list[splits.Carved]:
        if self._carved is None:
            train = self._options.train
            sources = [train if name is None else _within(train, name) for name in self._weights()]
            self._carved = [self._split(self._shards(source, "train")) for source in sources]
        return self._carved

    def _shards(self, source: Any, split: str) -> list[Shard]:
        options = self._options
        surveyor = Surveyor(self._naming(split).wanted, self._cache, self._shard_cache)
        shards = surveyor.shards(self._task.locate(source, split), split)
        if not any(shard.rows for shard in shards):
            mixed = options.mixture and split == "train"
            raise RelitError(f"{source if mixed else options.label(split)} has no records")
        return shards

    def _naming(self, split: str) -> Naming:
        options = self._options
        return Naming(self._task.fields, options.columns, self._task.optional_fields(split))

    def _split(self, shards: list[Shard]) -> splits.Carved:
        options = self._options
        fractions = [options.val_fraction, options.test_fraction]
        if self._task.group_field is None or not any(fractions):
            return splits.by_position(shards, fractions, options.seed)
        return [splits.by_saved_sides(shard, self._sides(shard, fractions)) for shard in shards]

    def _sides(self, shard: Shard, fractions: list[float]) -> Path:
        """Read a shard once to see which group, and so which split, each record belongs to."""
        options = self._options
        settings = versions.plain(self._task.parse_settings())
        key = [
            self._task.name,
            self._task.code_key,
            shard.key,
            options.columns,
            settings,
            fractions,
            options.seed,
        ]
        path = self._cache.folder / "shards" / f"{digest(key)}.sides"
        if not path.exists():
            if self._cache.should_stop():
                raise Interrupted
            whole = Share(shard, shard.rows)
            records = scan(whole, self._naming("train"), self._shard_cache)
            rows = checked(records, self._task.parser("train"), None, self._task.group_field)
            sides = bytes(
                splits.side_of(row["group"], fractions, options.seed)
                if isinstance(row, dict)
                else 0
                for row in rows
            )
            with atomic.replacing(path) as unfinished:
                unfinished.write_bytes(sides)
        return path

    def _refuse_duplicates(self, stream: Stream, split: str, identity: dict[str, Any]) -> None:
        """Predictions are filed by id, so outside training two records may not share one."""
        options = self._options
        key = [self._task.name, self._task.code_key, split, identity, options.columns, options.seed]
        passed = self._cache.folder / "shards" / f"{digest(key)}.unique"
        if not passed.exists():
            parse = self._task.parser(split)
            for _ in checked(stream.in_input_order(), parse, self._task.unique_field, None):
                if self._cache.should_stop():
                    raise Interrupted
            atomic.write_text(passed, "")


def _within(root: str | Path, name: str) -> str | Path:
    if is_url(name) or name.startswith(("/", "~")):
        return name
    if not is_url(str(root)):
        return Path(root, name)
    # Over HTTP, only the final slash tells a folder from a file.
    is_folder = is_http(str(root)) and "." not in name.rpartition("/")[2] and name[-1] != "/"
    return f"{str(root).rstrip('/')}/{name}{'/' if is_folder else ''}"
