"""A whole run: resume, train, evaluate, export, and mark it finished."""

from pathlib import Path

from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from relit.callbacks.resume import lightning_state
from relit.callbacks.resume.own_files import refuse_foreign_predictions
from relit.callbacks.resume.trainer_setup import flush_loggers
from relit.datamodules import BaseDataModule
from relit.models.sharding.stand_in import readable_on_rank_zero
from relit.run import checkpoints, starting_over
from relit.run.curves import draw_curves
from relit.run.directory import RunDirectory
from relit.run.export import export, export_adapter, exports_adapter
from relit.run.weights import load_weights
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.strategies.refusals import refuse_unexportable

from .description import describe, seeds_in_words
from .equipment import equip
from .evaluation_sets import refuse_unfit_for_sets
from .finished import is_finished
from .limits import checking_limits
from .recording import recording
from .results import report, training_results
from .saved_config import SavedConfig

# From the prefix of a split's results to the name of its data.
_SPLITS = {"eval": "val", "test": "test"}


def fit(
    trainer: Trainer,
    model: LightningModule,
    datamodule: LightningDataModule | None = None,
    *,
    load_best: bool = False,
    ckpt_path: str | Path | None = None,
    start_over: bool = False,
) -> dict[str, float]:
    """Do what `relit fit` does, in the trainer's `default_root_dir`. Call it again to resume.

    It trains, exports, validates and tests, and gives the loggers the config. It writes
    `attempts.jsonl`, `checkpoints/`, `metrics.csv`, `curves.png`, `model/`, each split's results
    and predictions, `run.json`, and last `all_results.json`.

    Args:
        trainer: It is given a `Requeue` unless it has one.
        model: Any LightningModule.
        datamodule: Leave it out if the model has its own loaders.
        load_best: Evaluate and export the best checkpoint of the trainer's `ModelCheckpoint`.
        ckpt_path: A checkpoint from elsewhere to continue, until the run has one of its own.
        start_over: Move the old run's files to `previous-<n>/` and begin again. A requeue of the
            same SLURM job still resumes.

    Returns:
        The content of all_results.json.

    Raises:
        RelitError: If the folder holds a different run, a live job or a user's file under one of
            these names; or if `load_best` has no monitor, or a monitor names none of the sets.
        SystemExit: With `Requeue`'s `exit_code`, once a signal has made it save.
    """
    requeue = equip(trainer, model)
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        trainer.fit(model, datamodule=datamodule)
        return {}
    refuse_unexportable(trainer.strategy, trainer.world_size)
    require_monitor(trainer, load_best)
    refuse_unfit_for_sets(trainer, model, datamodule)
    run = RunDirectory(trainer.default_root_dir)
    description = describe(trainer, model, datamodule, load_best)
    if start_over and trainer.global_step:
        raise RelitError("start_over needs a new Trainer and a new module, as these have trained")
    if start_over and not (start_over := starting_over.is_due(run)):
        log.info(
            f"{run.root} resumes, as this job has started over already; "
            "a new SLURM job, or another --rdzv-id for torchrun, starts over again"
        )
    if start_over and trainer.is_global_zero:
        inputs = {name: model.hparams.get(name) for name in ("pretrained", "tokenizer")}
        starting_over.refuse_to_move(run, inputs | {"ckpt_path": ckpt_path})
        refuse_foreign_outputs(trainer, model, datamodule, run)  # A refusal must move nothing.
    recorded = recording(trainer, model, datamodule, description["settings"])
    with requeue._owning(trainer, start_over), recorded:
        if start_over and trainer.is_global_zero:
            _restore_config(trainer, run)
        # The other ranks may see the old run while rank zero moves it.
        if trainer.is_global_zero or not start_over:
            if is_finished(run, description, model, datamodule):
                log.info(f"{run.root} is finished; raise max_epochs or max_steps to train on")
                _load_final_weights(run, model, load_best)
                return atomic.read_json(run.all_results)
            refuse_foreign_outputs(trainer, model, datamodule, run)
        log.info(seeds_in_words(datamodule))
        with checking_limits(trainer):
            trainer.fit(model, datamodule=datamodule, ckpt_path=ckpt_path)
        if trainer.is_global_zero:
            run.claim(run.all_results).unlink(missing_ok=True)
        # Spawned ranks hand back their weights, but not what the data decided about the model.
        if load_best or requeue._resumption is None:
            _load_final_weights(run, model, load_best)
        results = training_results(trainer, model, datamodule, run)
        with readable_on_rank_zero(model) as whole:
            if trainer.is_global_zero:
                export(whole, run.claim(run.model))
                if exports_adapter(whole):
                    export_adapter(whole, run.claim(run.adapter))
        if trainer.is_global_zero and trainer.loggers and run.metrics.exists():
            draw_curves(run.metrics, run.claim(run.curves))
        for prefix in _scored_splits(trainer, model, datamodule):
            evaluate = trainer.validate if prefix == "eval" else trainer.test
            scores = evaluate(model, datamodule=datamodule, verbose=False)
            results |= report(trainer, prefix, scores, datamodule)
        if trainer.is_global_zero:
            atomic.write_json(run.claim(run.finished_with), description)
            atomic.write_json(run.all_results, results)
        trainer.strategy.barrier()
        flush_loggers(trainer)
        log.info(f"finished; the model is in {run.model}")
        return results


def require_monitor(trainer: Trainer, load_best: bool) -> None:
    if load_best and getattr(trainer.checkpoint_callback, "monitor", None) is None:
        raise RelitError("load_best needs a ModelCheckpoint callback with a `monitor`")


def _scored_splits(
    trainer: Trainer, model: LightningModule, data: LightningDataModule | None
) -> list[str]:
    return [prefix for prefix, split in _SPLITS.items() if _has_data(trainer, model, data, split)]


def refuse_foreign_outputs(
    trainer: Trainer, model: LightningModule, data: LightningDataModule | None, run: RunDirectory
) -> None:
    """Check now the names that are written only once training has begun."""
    scored = _scored_splits(trainer, model, data)
    results_files = (run.results(prefix) for prefix in ("train", *scored))
    pictures = [run.curves] if trainer.loggers else []
    run.refuse_foreign(run.model, run.finished_with, run.attempts, *results_files, *pictures)
    if exports_adapter(model):
        run.refuse_foreign(run.adapter)
    refuse_foreign_predictions(run, model, data, *scored)


def _restore_config(trainer: Trainer, run: RunDirectory) -> None:
    """The command may name the config that has just moved, and ranks and requeues read it again."""
    for callback in lightning_state.callbacks(trainer):
        if isinstance(callback, SavedConfig):
            callback.write(run)


def _load_final_weights(run: RunDirectory, model: LightningModule, best: bool) -> None:
    if saved := checkpoints.resume_checkpoints(run.checkpoints):
        load_weights(model, checkpoints.best_checkpoint(run) if best else saved[0])


def _has_data(
    trainer: Trainer, model: LightningModule, data: LightningDataModule | None, split: str
) -> bool:
    step = "validation_step" if split == "val" else "test_step"
    if not (is_overridden(step, model) and getattr(trainer, f"limit_{split}_batches")):
        return False
    if isinstance(data, BaseDataModule):
        return data._has(split)
    return any(is_overridden(f"{split}_dataloader", owner) for owner in (data, model))
