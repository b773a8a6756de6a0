"""run.json: what a run was asked to do, as far as that shows without reading its data."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from lightning import LightningDataModule, LightningModule, Trainer

from relit.callbacks.resume import run_settings
from relit.datamodules import BaseDataModule, TaskDataModule
from relit.datamodules.sources.reading import source_signature
from relit.run import versions
from relit.runtime.errors import RelitError

SPLITS = ("train", "val", "test")
# They change nothing about a trained model or its scores.
_INCIDENTAL_DATA_OPTIONS = (
    *("predict", "eval_batch_size", "batch_size", "num_workers", "bad_records"),
    *("cache_dir", "shard_cache_dir", "shard_cache_gb"),
)


def describe(
    trainer: Trainer, model: LightningModule, data: LightningDataModule | None, load_best: bool
) -> dict[str, Any]:
    description = {
        "limits": run_settings.limits(trainer),
        "load_best": load_best,
        "settings": settings(model, data),
        "batches": _batches(trainer, model, data),
        "conditions": run_settings.conditions(trainer),
        "evaluation_limits": {"val": trainer.limit_val_batches, "test": trainer.limit_test_batches},
        "file_signatures": file_signatures(data, *SPLITS),
    }
    versions.stamp(description)
    return description


def settings(model: LightningModule, data: LightningDataModule | None) -> dict[str, Any]:
    options = dict(data.hparams) if data is not None else {}
    if isinstance(data, BaseDataModule):
        options |= {field.name: getattr(data, field.name) for field in fields(data)}
        del options["split_seed"]
        options["seed"] = data._options.stored_seed
        is_records = isinstance(data, TaskDataModule)
        for split in SPLITS:
            sets = data._options.sets.get(split, {})
            described = {name: _describe_source(one, is_records) for name, one in sets.items()}
            options[split] = described or _describe_source(options[split], is_records)
    return {
        "seed_everything": run_settings.requested_seed(),
        "model": run_settings.model_settings(model),
        "data": {
            name: versions.plain(value)
            for name, value in options.items()
            if name not in _INCIDENTAL_DATA_OPTIONS
        },
    }


def seeds_in_words(data: LightningDataModule | None) -> str:
    """Each seed with what it decides, as `seed_everything` alone is expected to decide it all."""
    seed = run_settings.requested_seed()
    seeds = [f"seed_everything {'not set' if seed is None else seed} (new weights, dropout)"]
    if isinstance(data, BaseDataModule):
        seeds.append(f"data.seed {data.seed} (order, masks)")
        if data.val_fraction or data.test_fraction:
            seeds.append(f"data.split_seed {data._options.split_seed} (held-out records)")
    return f"seeds: {', '.join(seeds)}"


def changed_settings(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A set that was added or removed is a change, unlike an option that only one side has."""
    changes = versions.differences(before, now)
    for split in SPLITS:
        old, new = (one["data"].get(split) for one in (before, now))
        if isinstance(old, Mapping) and isinstance(new, Mapping) and old.keys() != new.keys():
            changes.append(f"data.{split} had {', '.join(old)} and now has {', '.join(new)}")
    return changes


def file_signatures(data: LightningDataModule | None, *splits: str) -> dict[str, str | None]:
    """For each split or named set, a value that changes whenever its files may have."""
    signatures: dict[str, str | None] = dict.fromkeys(splits)
    if isinstance(data, BaseDataModule):
        options = data._options
        signatures |= {key: local_signature(options.source(key)) for key in options.keys(*splits)}
    return signatures


def local_signature(source: Any) -> str | None:
    """It is None unless the files are on this disk."""
    parts = _parts(source)
    if parts and all(isinstance(part, str | Path) and _is_local(str(part)) for part in parts):
        with suppress(RelitError, OSError):
            return source_signature(parts)
    return None


def _parts(source: Any) -> list[Any]:
    """Named sets and parallel files are mappings, and the first may hold the second."""
    if isinstance(source, Mapping):
        return [part for one in source.values() for part in _parts(one)]
    return list(source) if isinstance(source, list | tuple) else [source]


def _is_local(location: str) -> bool:
    """The name of a hub data set is neither an existing path nor a glob."""
    is_glob = not set(location).isdisjoint("*?[")
    return "://" not in location and (is_glob or os.path.lexists(Path(location).expanduser()))


def _batches(trainer: Trainer, model: LightningModule, data: Any) -> dict[str, Any]:
    """Counted in examples, so that other ranks or other accumulation are no change."""
    size = getattr(data, "batch_size", None)
    size = size or (model if data is None else data).hparams.get("batch_size")
    if not isinstance(size, int):
        return {}
    size *= trainer.world_size
    limit = trainer.limit_train_batches
    return {
        "global batch": size * run_settings.accumulation(trainer),
        "limit_train_batches": f"{limit * size} examples" if isinstance(limit, int) else limit,
    }


def _describe_source(source: Any, is_records: bool) -> Any:
    """Files go by name, so that a finished run can say so after its data has gone."""
    if isinstance(source, Mapping):  # Parallel files.
        return {role: _describe_source(part, is_records=False) for role, part in source.items()}
    parts = source if isinstance(source, list | tuple) else [source]
    if source is None or (len(parts) <= 20 and all(isinstance(p, str | Path) for p in parts)):
        return source
    if not hasattr(source, "__len__"):
        return type(source).__name__
    content = f" ({source_signature(source)[:8]})" if is_records else ""
    return f"{len(source)} items{content}"
