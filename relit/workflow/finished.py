"""Whether a command asks for the run that has finished, so that its results may be returned."""

from typing import Any

from lightning import LightningDataModule, LightningModule

from relit.callbacks.resume import run_settings
from relit.datamodules import BaseDataModule
from relit.run import checkpoints, versions
from relit.run.directory import RunDirectory
from relit.run.weights import newest_checkpoint
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.tasks.named_sets import split_of

from .description import changed_settings

# They tell where the command runs, such as on a login node, and not what it asks for.
_MACHINE_CONDITIONS = ("the number of threads", "the device", "matmul_precision", "torch")


def is_finished(
    run: RunDirectory,
    description: dict[str, Any],
    model: LightningModule,
    data: LightningDataModule | None,
) -> bool:
    """A change that a resume would refuse is refused, and any other gets a warning."""
    if not run.finished:
        return False
    if not run.finished_with.exists():
        return True
    before = atomic.read_json(run.finished_with)
    versions.check_format(before, run.finished_with)
    if not run_settings.limits_were_raised(before["limits"], description["limits"]):
        changes = changed_settings(before["settings"], description["settings"])
        versions.refuse_changes(changes, run.root)
        if before["load_best"] == description["load_best"]:
            _compare_training(run, before, description, model, data)
            return True
    if not checkpoints.resume_checkpoints(run.checkpoints):
        raise RelitError(
            f"{run.root} is finished, and has no checkpoint left to continue from; "
            "add --start_over to train from the beginning"
        )
    return False


def _compare_training(
    run: RunDirectory, before: dict[str, Any], now: dict[str, Any], model: Any, data: Any
) -> None:
    # Earlier versions left these out of run.json, but the last checkpoint has them.
    newest = newest_checkpoint(run)
    saved = checkpoints.read_outline(newest)[checkpoints.RESUME_KEY] if newest else {}
    saved_data = saved.get("settings", {}).get("data", {})
    changes = versions.differences(before.get("batches", saved_data), now["batches"], "data")
    versions.refuse_changes(changes, run.root)

    signatures = before.get("file_signatures", {})
    touched = {
        split
        for split, signature in now["file_signatures"].items()
        if signature is not None and signature != signatures.get(split)
    }
    trained_with = {key for key in touched if split_of(key) != "test"}
    if saved_data and (trained_with or _is_remote(data)):
        changes = versions.differences(saved_data, _training_data(model, data), "data")
        versions.refuse_changes(changes, run.root)
        touched -= trained_with
    if getattr(data, "test_fraction", 0) and "train" not in touched:
        touched.discard("test")

    conditions = {k: v for k, v in now["conditions"].items() if k not in _MACHINE_CONDITIONS}
    ignored = versions.differences(before["limits"], now["limits"])
    ignored += versions.differences(
        before.get("conditions", saved.get("conditions", {})), conditions
    )
    ignored += [
        f"the files of data.{split} were changed or copied"
        for split in sorted(touched & signatures.keys())
    ]
    if ignored:
        log.warning(
            f"{'; '.join(ignored)}, but these results are from before; "
            "add --start_over to train again"
        )


def _is_remote(data: Any) -> bool:
    if not isinstance(data, BaseDataModule):
        return False
    sources = map(data._options.source, data._options.keys("train", "val"))
    return any(isinstance(source, str) and "://" in source for source in sources)


def _training_data(model: LightningModule, data: BaseDataModule) -> dict[str, Any]:
    """What a resume would compare. It reads the data, which the cache usually has."""
    try:
        view = data._view(model, "train")
        view.test = None
        view.setup("fit")
        return view._loader("train").state_dict()
    except (RelitError, OSError) as error:
        log.warning(f"cannot tell whether the data has changed since the run finished: {error}")
        return {}
