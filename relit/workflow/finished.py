"""What a run finished with, and whether a later command asks for that same run."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from lightning import LightningDataModule, LightningModule, Trainer

from relit.callbacks.resume import run_settings
from relit.datamodules import BaseDataModule, TaskDataModule
from relit.datamodules.sources.reading import source_signature
from relit.run import checkpoints, versions
from relit.run.directory import RunDirectory
from relit.runtime import atomic
from relit.runtime.errors import RelitError

# They change nothing about a trained model or its scores.
_INCIDENTAL_DATA_OPTIONS = (
    *("predict", "eval_batch_size", "batch_size", "num_workers"),
    *("cache_dir", "shard_cache_dir", "shard_cache_gb"),
)


def describe(
    trainer: Trainer, model: LightningModule, data: LightningDataModule | None, load_best: bool
) -> dict[str, Any]:
    options = dict(data.hparams) if data is not None else {}
    if isinstance(data, BaseDataModule):
        options |= {field.name: getattr(data, field.name) for field in fields(data)}
        for split in ("train", "val", "test"):
            options[split] = _describe_source(
                options[split], is_records=isinstance(data, TaskDataModule)
            )
    description = {
        "limits": run_settings.limits(trainer),
        "load_best": load_best,
        "settings": {
            "seed_everything": run_settings.requested_seed(),
            "model": run_settings.model_settings(model),
            "data": {
                name: versions.plain(value)
                for name, value in options.items()
                if name not in _INCIDENTAL_DATA_OPTIONS
            },
        },
    }
    versions.stamp(description)
    return description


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


def is_finished(run: RunDirectory, description: dict[str, Any]) -> bool:
    if not run.finished:
        return False
    if not run.finished_with.exists():
        return True
    before = atomic.read_json(run.finished_with)
    versions.check_format(before, run.finished_with)
    longer = run_settings.limits_were_raised(before["limits"], description["limits"])
    if not longer:
        changes = versions.differences(before["settings"], description["settings"])
        versions.refuse_changes(changes, run.root)
    if not longer and before["load_best"] == description["load_best"]:
        return True
    if not checkpoints.resume_checkpoints(run.checkpoints):
        raise RelitError(f"{run.root} is finished, and has no checkpoint left to continue from")
    return False
