"""What named validation and test sets ask of a trainer, checked before it trains."""

import inspect

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities.model_helpers import is_overridden

from relit.callbacks.resume import lightning_state
from relit.runtime.errors import RelitError
from relit.tasks.named_sets import names_in, require_set_in_monitor


def refuse_unfit_for_sets(trainer: Trainer, model: LightningModule, data: object) -> None:
    callbacks = lightning_state.callbacks(trainer)
    for callback in callbacks:
        if isinstance(callback, ModelCheckpoint | EarlyStopping) and callback.monitor:
            require_set_in_monitor(callback, callback.monitor, names_in(data, "val"))
    for split, stage in (("val", "validation"), ("test", "test")):
        is_run = is_overridden(f"{stage}_step", model)
        if is_run and len(names_in(data, split)) > 1:
            for owner in (model, *callbacks):
                for hook in (f"{stage}_step", f"on_{stage}_batch_start", f"on_{stage}_batch_end"):
                    _require_loader_index(owner, hook, split)


def _require_loader_index(owner: object, hook: str, split: str) -> None:
    """Lightning would fail only when it calls the hook, which for a test is after training."""
    if not hasattr(owner, hook):
        return
    parameters = inspect.signature(getattr(owner, hook)).parameters
    takes_any = any(one.kind is one.VAR_POSITIONAL for one in parameters.values())
    if not (takes_any or parameters.keys() & {"dataloader_idx", "dataloader_iter"}):
        raise RelitError(
            f"data.{split} has several named sets, so {type(owner).__qualname__}.{hook} is told "
            "which one a batch is from; give it a last argument `dataloader_idx=0`"
        )
