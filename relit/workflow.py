"""A whole run: resume, train, evaluate, export, and mark it finished."""

import sys
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.utilities.model_helpers import is_overridden

from relit.callbacks import ImageLogger, Requeue
from relit.callbacks.progress_lines import ProgressLines
from relit.callbacks.resume import run_settings
from relit.callbacks.resume.trainer_setup import flush_loggers
from relit.datamodules import BaseDataModule
from relit.datamodules.sources.reading import source_signature
from relit.lit_modules.base import BaseModule
from relit.run import checkpoints, versions
from relit.run.checkpoints import best_checkpoint
from relit.run.curves import draw_curves
from relit.run.directory import RunDirectory
from relit.run.export import export
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.tasks.handshake import DrawsPictures

# They change nothing about a trained model or its scores.
_INCIDENTAL_DATA_OPTIONS = (
    *("predict", "eval_batch_size", "batch_size", "num_workers"),
    *("cache_dir", "shard_cache_dir", "shard_cache_gb"),
)


def fit(
    trainer: Trainer,
    model: LightningModule,
    datamodule: LightningDataModule | None = None,
    *,
    load_best: bool = False,
    ckpt_path: str | Path | None = None,
) -> dict[str, float]:
    """Do what `relit fit` does, in the trainer's `default_root_dir`. Call it again to resume.

    Args:
        trainer: It is given a `Requeue` unless it has one.
        model: Any LightningModule.
        datamodule: Leave it out if the model has its own loaders.
        load_best: Evaluate and export the best checkpoint of the trainer's `ModelCheckpoint`.
        ckpt_path: A checkpoint from elsewhere to continue, until the run has one of its own.

    Returns:
        The content of all_results.json.
    """
    requeue = with_requeue(trainer)
    with_image_logger(trainer, model)
    _with_progress_lines(trainer)
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        trainer.fit(model, datamodule=datamodule)
        return {}
    if load_best and getattr(trainer.checkpoint_callback, "monitor", None) is None:
        raise RelitError("load_best needs a ModelCheckpoint callback with a `monitor`")
    run = RunDirectory(trainer.default_root_dir)
    description = _describe(trainer, model, datamodule, load_best)
    with requeue._owning(trainer):
        if _is_finished(run, description):
            log.info(f"{run.root} is finished; raise max_epochs or max_steps to train on")
            _load_final_weights(run, model, load_best)
            return atomic.read_json(run.all_results)
        trainer.fit(model, datamodule=datamodule, ckpt_path=ckpt_path)
        if trainer.is_global_zero:
            run.all_results.unlink(missing_ok=True)
        # Spawned ranks hand back their weights, but not what the data decided about the model.
        if load_best or requeue._resumption is None:
            _load_final_weights(run, model, load_best)
        results = _training_results(trainer, model, run)
        if trainer.is_global_zero:
            export(model, run.model)
            if run.metrics.exists():
                draw_curves(run.metrics, run.curves)
        if _has_data(trainer, model, datamodule, "val"):
            scores = trainer.validate(model, datamodule=datamodule, verbose=False)
            results |= report(trainer, "eval", scores)
        if _has_data(trainer, model, datamodule, "test"):
            scores = trainer.test(model, datamodule=datamodule, verbose=False)
            results |= report(trainer, "test", scores)
        if trainer.is_global_zero:
            atomic.write_json(run.finished_with, description)
            atomic.write_json(run.all_results, results)
        trainer.strategy.barrier()
        flush_loggers(trainer)
        log.info(f"finished; the model is in {run.model}")
        return results


def with_requeue(trainer: Trainer) -> Requeue:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if not any(isinstance(callback, Requeue) for callback in callbacks):
        callbacks.insert(0, Requeue())
    return next(callback for callback in callbacks if isinstance(callback, Requeue))


def with_image_logger(trainer: Trainer, model: LightningModule) -> None:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if isinstance(model, DrawsPictures) and not any(isinstance(c, ImageLogger) for c in callbacks):
        callbacks.append(ImageLogger())


def _with_progress_lines(trainer: Trainer) -> None:
    """Lightning's default bar writes nothing to a log file until it ends."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    is_mute = isinstance(trainer.progress_bar_callback, RichProgressBar) and not sys.stdout.isatty()
    if is_mute and not any(isinstance(callback, ProgressLines) for callback in callbacks):
        callbacks.append(ProgressLines())


def report(trainer: Trainer, prefix: str, outputs: list[Mapping[str, float]]) -> dict[str, float]:
    """Print and write one split's metrics, all named with its prefix so that none collide."""
    results = {
        name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": value
        for output in outputs
        for name, value in output.items()
    }
    if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        atomic.write_json(RunDirectory(trainer.default_root_dir).results(prefix), results)
    log.info(", ".join(f"{name} {value:.5g}" for name, value in results.items()))
    return results


def exported_checkpoint(run: RunDirectory) -> Path | None:
    """The checkpoint whose weights a finished run exported, if it is still there."""
    saved = checkpoints.resume_checkpoints(run.checkpoints)
    if not (saved and run.finished_with.exists()):
        return None
    path = best_checkpoint(run) if atomic.read_json(run.finished_with)["load_best"] else saved[0]
    return path if path.exists() else None


def _load_final_weights(run: RunDirectory, model: LightningModule, best: bool) -> None:
    if newest := checkpoints.resume_checkpoints(run.checkpoints):
        path = best_checkpoint(run) if best else newest[0]
        log.info(f"using the weights of {path}")
        checkpoint = checkpoints.read(path)
        model.on_load_checkpoint(checkpoint)
        model.load_state_dict(checkpoint["state_dict"], strict=model.strict_loading)
        if isinstance(model, BaseModule):
            model._use_saved_tokenizer(checkpoint)


def _describe(
    trainer: Trainer, model: LightningModule, data: LightningDataModule | None, load_best: bool
) -> dict[str, Any]:
    options = dict(data.hparams) if data is not None else {}
    if isinstance(data, BaseDataModule):
        options |= {field.name: getattr(data, field.name) for field in fields(data)}
        for split in ("train", "val", "test"):
            options[split] = _describe_source(options[split], is_records=bool(data._fields))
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


def _is_finished(run: RunDirectory, description: dict[str, Any]) -> bool:
    if not run.finished:
        return False
    if not run.finished_with.exists():
        return True
    before = atomic.read_json(run.finished_with)
    versions.check_format(before, run.finished_with)
    longer = run_settings.grew(before["limits"], description["limits"])
    if not longer:
        changes = versions.differences(before["settings"], description["settings"])
        versions.refuse_changes(changes, run.root)
    if not longer and before["load_best"] == description["load_best"]:
        return True
    if not checkpoints.resume_checkpoints(run.checkpoints):
        raise RelitError(f"{run.root} is finished, and has no checkpoint left to continue from")
    return False


def _training_results(
    trainer: Trainer, model: LightningModule, run: RunDirectory
) -> dict[str, float]:
    # From the last checkpoint, as this process may have trained nothing, or spawned those that did.
    saved = checkpoints.resume_checkpoints(run.checkpoints)
    if not saved:
        raise RelitError("nothing was trained; see max_epochs, max_steps and limit_train_batches")
    checkpoint = checkpoints.read(saved[0])
    steps, seconds = checkpoint["global_step"], checkpoint[checkpoints.RESUME_KEY]["seconds"]
    results = model._training_summary(checkpoint) if isinstance(model, BaseModule) else {}
    results |= {"steps": steps, "runtime": seconds, "steps_per_second": steps / seconds}
    if "samples" in results:
        results["samples_per_second"] = results["samples"] / seconds
    return report(trainer, "train", [results])


def _has_data(
    trainer: Trainer, model: LightningModule, data: LightningDataModule | None, split: str
) -> bool:
    step = "validation_step" if split == "val" else "test_step"
    if not (is_overridden(step, model) and getattr(trainer, f"limit_{split}_batches")):
        return False
    if isinstance(data, BaseDataModule):
        return data._has(split)
    return any(is_overridden(f"{split}_dataloader", owner) for owner in (data, model))
