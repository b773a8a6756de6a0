"""From a DataModule's sources to its streams, with no record tokenised."""

from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from relit.run import versions
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.seeds import digest

from ..pipeline.cache import Cache, Interrupted
from ..pipeline.checking import checked
from ..pipeline.preparation import CARVED, Preparation, Prepared
from ..sources.files import is_http, is_url
from ..sources.reading import Naming
from . import shard_cache, splits
from .manifest import Surveyor
from .order import Plan, Share
from .reading import Stream, scan
from .shards import Shard

if TYPE_CHECKING:
    from ..base import BaseDataModule


def check_options(data: "BaseDataModule") -> None:
    for name in ("mixture", "epoch_size"):
        if getattr(data, name) is not None and not data.streaming:
            raise RelitError(f"{name} needs streaming: true")
    for name in ("epoch_size", "shuffle_window", "shard_cache_gb"):
        if (value := getattr(data, name)) is not None and not 0 < value < float("inf"):
            raise RelitError(f"{name} must be above 0, not {value}")
    if data.mixture is None:
        return
    if not any(data.mixture.values()) or not all(0 <= w < np.inf for w in data.mixture.values()):
        raise RelitError(f"mixture needs weights of at least 0, not all 0, but is {data.mixture}")
    if data.epoch_size is None:
        raise RelitError("a mixture has no end of its own; set epoch_size to a number of records")
    if not isinstance(data.train, str | Path | None):
        raise RelitError("with a mixture, train is the folder or URL that holds its sources")


class StreamPreparation(Preparation):
    def __init__(self, data: "BaseDataModule", cache: Cache) -> None:
        super().__init__(data, cache)
        given = data.shard_cache_dir
        folder = Path(given).expanduser() if given else shard_cache.default_folder()
        self._shard_cache = shard_cache.ShardCache(folder, int(data.shard_cache_gb * 10**9))
        self._carved: list[splits.Carved] | None = None

    def records(self, split: str) -> Prepared:
        raise RelitError(
            f"a stream needs a ready tokenizer, but {self._data._name()} would build one from all "
            f"of the {split} data; give the module `tokenizer`, or turn streaming off"
        )

    def examples(self, split: str) -> Prepared:
        data, stream = self._data, self.stream(split)
        shards = [[share.shard for share in shares] for shares in stream.plan.sources]
        identity: dict[str, Any] = {
            "manifest": digest([[list(s.marks.values()) for s in source] for source in shards]),
            "shards": {p: mark for source in shards for s in source for p, mark in s.marks.items()},
        }
        if split == "train":
            weights = stream.plan.weights
            identity |= {
                # A stream is not hashed once parsed, so these stand for how it is read.
                "columns": sorted(map(list, (data.columns or {}).items())),
                "parsing": versions.plain(data._parse_options()),
                "mixture": [float(weight / sum(weights)) for weight in weights],
                "epoch_size": data.epoch_size,
            }
        if split == "train" or data._fraction(split):
            identity |= {name: getattr(data, name) for name in ("val_fraction", "test_fraction")}
        if split != "train" and data._unique_field:
            self._refuse_duplicates(stream, split, identity)
        identity |= data._settings()
        if data._tokenizer is not None:
            identity["vocabulary"] = digest(data._tokenizer.get_vocab())
        return Prepared(stream, identity)

    def stream(self, split: str) -> Stream:
        data = self._data
        if split == "train" or data._fraction(split):
            side = CARVED.index(split)
            sources = [[shares[side] for shares in carved] for carved in self._training_sources()]
            naming = self._naming("train")
        else:
            sources = [[Share(s, s.rows) for s in self._shards(getattr(data, split), split)]]
            naming = self._naming(split)
        sources = [[share for share in shares if share.count] for shares in sources]
        if split != "train":
            plan = Plan([[share for shares in sources for share in shares]])
        else:
            weights = list(self._weights().values())
            plan = Plan(sources, data.seed, data.shuffle_window, weights, data.epoch_size)
        if not all(plan.sources):
            cause = "lower the fractions" if split == "train" else f"raise {split}_fraction"
            raise RelitError(f"{data._label(split)} is empty once it is split; {cause}")
        return Stream(plan, naming, self._shard_cache)

    def _weights(self) -> dict[str | None, Fraction]:
        """By the source's name, sorted so that the order of a config's lines changes nothing."""
        mixture = self._data.mixture
        if mixture is None:
            return {None: Fraction(1)}
        return {name: Fraction(str(mixture[name])) for name in sorted(mixture) if mixture[name]}

    def _training_sources(self) -> list[splits.Carved]:
        if self._carved is None:
            train = self._data.train
            sources = [train if name is None else _within(train, name) for name in self._weights()]
            self._carved = [self._split(self._shards(source, "train")) for source in sources]
        return self._carved

    def _shards(self, source: Any, split: str) -> list[Shard]:
        data = self._data
        surveyor = Surveyor(self._naming(split).wanted, self._cache, self._shard_cache)
        shards = surveyor.shards(data._streamed(source, split), split)
        if not any(shard.rows for shard in shards):
            mixed = data.mixture and split == "train"
            raise RelitError(f"{source if mixed else data._label(split)} has no records")
        return shards

    def _naming(self, split: str) -> Naming:
        data = self._data
        return Naming(data._fields, data.columns, data._label_fields if split == "predict" else ())

    def _split(self, shards: list[Shard]) -> splits.Carved:
        data = self._data
        fractions = [data.val_fraction, data.test_fraction]
        if data._group_field is None or not any(fractions):
            return splits.by_position(shards, fractions, data.seed)
        return [splits.by_saved_sides(shard, self._sides(shard, fractions)) for shard in shards]

    def _sides(self, shard: Shard, fractions: list[float]) -> Path:
        """Read a shard once to see which group, and so which split, each record belongs to."""
        data = self._data
        key = [data._name(), shard.key, data.columns, data._parse_options(), fractions, data.seed]
        path = self._cache.folder / "shards" / f"{digest(key)}.sides"
        if not path.exists():
            if self._cache.should_stop():
                raise Interrupted
            whole = Share(shard, shard.rows)
            records = scan(whole, self._naming("train"), self._shard_cache)
            rows = checked(records, partial(data._parse, labelled=True), None, data._group_field)
            sides = bytes(
                splits.side_of(row["group"], fractions, data.seed) if isinstance(row, dict) else 0
                for row in rows
            )
            with atomic.replacing(path) as unfinished:
                unfinished.write_bytes(sides)
        return path

    def _refuse_duplicates(self, stream: Stream, split: str, identity: dict[str, Any]) -> None:
        """Predictions are filed by id, so outside training two records may not share one."""
        data = self._data
        key = [data._name(), split, identity, data.columns, data.seed]
        passed = self._cache.folder / "shards" / f"{digest(key)}.unique"
        if not passed.exists():
            parse = partial(data._parse, labelled=split != "predict")
            for _ in checked(stream.in_input_order(), parse, data._unique_field, None):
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
