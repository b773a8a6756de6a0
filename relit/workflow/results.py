"""The `*_results.json` files."""

from collections.abc import Mapping

from lightning import LightningModule, Trainer

from relit.datamodules import BaseDataModule
from relit.datamodules.pipeline.skipped import count_listed
from relit.lit_modules.base import BaseModule
from relit.run import checkpoints
from relit.run.directory import RunDirectory
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.tasks.named_sets import SPLIT_OF_PREFIX, name_of, names_in, prefix_of


def report(
    trainer: Trainer, prefix: str, outputs: list[Mapping[str, float]], data: object
) -> dict[str, float]:
    """Print and write one split's metrics, all named with its prefix so that none collide."""
    run = RunDirectory(trainer.default_root_dir)
    split = SPLIT_OF_PREFIX[prefix]
    sets = names_in(data, split)
    results = {
        _result_name(prefix, name, sets): value
        for output in outputs
        for name, value in output.items()
    }
    if isinstance(data, BaseDataModule):
        for key, count in count_listed(run, data._options, split).items():
            results[f"{prefix_of(prefix, name_of(key))}_skipped_records"] = count
    if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        atomic.write_json(run.claim(run.results(prefix)), results)
    log.info(", ".join(f"{name} {value:.5g}" for name, value in results.items()))
    return results


def _result_name(prefix: str, logged: str, sets: list[str]) -> str:
    """What a user's own module logs for a named set has only the number of its loader, if that."""
    name, _, number = logged.removeprefix(f"{prefix}_").partition("/dataloader_idx_")
    if sets and (number or (len(sets) == 1 and not logged.startswith(f"{prefix}_{sets[0]}_"))):
        return f"{prefix}_{sets[int(number or 0)]}_{name}"
    return f"{prefix}_{logged.removeprefix(f'{prefix}_')}"


def training_results(
    trainer: Trainer, model: LightningModule, data: object, run: RunDirectory
) -> dict[str, float]:
    # From the last checkpoint, as this process may have trained nothing, or spawned those that did.
    saved = checkpoints.resume_checkpoints(run.checkpoints)
    if not saved:
        raise RelitError("nothing was trained; see max_epochs, max_steps and limit_train_batches")
    checkpoint = checkpoints.read(saved[0])
    steps, seconds = checkpoint["global_step"], checkpoint[checkpoints.RESUME_KEY]["seconds"]
    results = model._training_summary(checkpoint) if isinstance(model, BaseModule) else {}
    results |= {"steps": steps, "runtime": seconds, "steps_per_second": steps / seconds}
    divergence = checkpoint[checkpoints.RESUME_KEY].get("divergence", {})
    results["skipped_steps"] = divergence.get("skipped_steps", 0)
    if "samples" in results:
        results["samples_per_second"] = results["samples"] / seconds
    return report(trainer, "train", [results], data)
