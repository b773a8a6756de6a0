"""Finding a run's trained weights, and putting them into a module."""

from collections.abc import Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, load_model
from torch import Tensor, nn
from torch.optim import Optimizer

from relit.models.sharding.deferred import Deferred, mapped, values_of
from relit.run import checkpoints
from relit.run.directory import RunDirectory
from relit.run.export import WEIGHTS_FILE, WritesExport
from relit.run.store.tensors import identity, is_sharded, laid_out_like, with_tensors
from relit.runtime import atomic
from relit.runtime.log import log


def newest_checkpoint(run: RunDirectory) -> Path | None:
    saved = checkpoints.resume_checkpoints(run.checkpoints)
    return next((path for path in saved if checkpoints.seems_whole(path)), None)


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
        _load_exported_state(module, source / WEIGHTS_FILE)


def _load_exported_state(module: nn.Module, path: Path) -> None:
    """Deferred weights stay on disk, where safetensors would fill them all in."""
    own = module.state_dict()
    if not any(isinstance(value, Deferred) for value in own.values()):
        load_model(module, path)
        return
    saved = load_file(path)
    # The file has a tied weight under only one of its names.
    tied = {identity(own[name]): saved[name] for name in saved.keys() & own.keys()}
    others = {name: tied[identity(one)] for name, one in own.items() if identity(one) in tied}
    load_state(module, others | saved)


def restore(module: Any, checkpoint: dict[str, Any], strict: bool) -> None:
    module.on_load_checkpoint(checkpoint)
    load_state(module, checkpoint["state_dict"], strict)


def load_state(module: nn.Module, state: Mapping[str, Any], strict: bool = True) -> None:
    """`load_state_dict`, from any checkpoint. For a sharded weight, a rank reads only its slice."""
    own: dict[str, Any] = dict(module.named_parameters(remove_duplicate=False))
    if any(map(is_sharded, own.values())):
        own |= module.state_dict()  # A module's hooks may give its weights other names.

    def place(name: str, saved: Tensor) -> Tensor:
        if isinstance(own.get(name), Deferred):  # It stays on disk until a rank takes its rows.
            return mapped(saved)
        # Any other weight is read from disk only as it is copied, and so one at a time.
        return laid_out_like(saved, own[name]) if is_sharded(own.get(name)) else saved

    module.load_state_dict(with_tensors(state, place), strict=strict)


def load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """`load_state_dict`, with each weight's state split between the ranks as the weight is."""

    def place(weight: Any, name: str, tensor: Tensor) -> Tensor:
        if is_sharded(weight) and tensor.dim():
            return laid_out_like(tensor, weight)
        return values_of(tensor).clone()  # The optimiser keeps it, and the file will be pruned.

    numbers = chain.from_iterable(group["params"] for group in saved["param_groups"])
    weights = chain.from_iterable(group["params"] for group in optimizer.param_groups)
    # If the groups differ, the optimiser says so.
    by_number = dict(zip(numbers, weights, strict=False))
    state = {
        number: with_tensors(values, partial(place, by_number.get(number)))
        for number, values in saved["state"].items()
    }
    optimizer.load_state_dict({**saved, "state": state})
