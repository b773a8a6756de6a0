"""Finding a run's trained weights, and putting them into a module."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_model

from relit.run import checkpoints
from relit.run.directory import RunDirectory
from relit.run.export import WEIGHTS_FILE, WritesExport
from relit.runtime import atomic
from relit.runtime.log import log


def newest_checkpoint(run: RunDirectory) -> Path | None:
    saved = checkpoints.resume_checkpoints(run.checkpoints)
    return next((path for path in saved if checkpoints.is_whole(path, tensors=False)), None)


def exported_checkpoint(run: RunDirectory) -> Path | None:
    """The checkpoint whose weights a finished run exported, if it is still there."""
    saved = checkpoints.resume_checkpoints(run.checkpoints)
    if not (saved and run.finished_with.exists()):
        return None
    best = atomic.read_json(run.finished_with)["load_best"]
    path = checkpoints.best_checkpoint(run) if best else saved[0]
    return path if path.exists() else None


def load_weights(module: Any, source: Path) -> None:
    """Load a checkpoint or an export into a LightningModule."""
    log.info(f"using the weights of {source}")
    if not source.is_dir():
        restore(module, checkpoints.read(source), module.strict_loading)
    elif not isinstance(module, WritesExport):  # A relit module is built from its export.
        load_model(module, source / WEIGHTS_FILE)


def restore(module: Any, checkpoint: dict[str, Any], strict: bool) -> None:
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(checkpoint["state_dict"], strict=strict)
