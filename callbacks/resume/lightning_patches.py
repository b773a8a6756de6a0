"""Lightning's private parts around steps and saves; `lightning_state` has those of its loops."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from relit.run.finite import require_finite


@contextmanager
def wrapping(owner: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send calls of a method to `wrapper`, whose first argument is the method itself."""
    own = vars(owner).get(method)
    setattr(owner, method, partial(wrapper, getattr(owner, method)))
    try:
        yield
    finally:
        delattr(owner, method)
        if own is not None:
            setattr(owner, method, own)


@contextmanager
def guarding_steps(
    trainer: Trainer, step: Callable[..., Any], inspect: Callable[[Optimizer], None]
) -> Iterator[None]:
    """Wrap each optimiser step in `step`, and let `inspect` see its gradients.

    No hook comes at the right moment for that: after every `on_before_optimizer_step`, which may
    change gradients, and before clipping, which can hide an infinite one.
    """
    plugin, clip = trainer.precision_plugin, partial(_inspect_and_clip, inspect)
    with wrapping(plugin, "optimizer_step", step), wrapping(plugin, "_clip_gradients", clip):
        yield


def _inspect_and_clip(
    inspect: Any, clip: Any, model: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
) -> None:
    """It is no closure, as the trainer has to stay picklable."""
    inspect(optimizer)
    clip(model, optimizer, *args, **kwargs)


def tell_scaler(scaler: Any, optimizer: Optimizer, non_finite: Tensor) -> None:
    """Replace what this rank found while unscaling, so that all ranks skip and rescale alike."""
    for found in scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values():
        found.copy_(non_finite)


def save_only_finite_weights(trainer: Trainer) -> None:
    """Every save on every rank passes here, whereas `save_weights_only` skips callbacks' hooks."""
    connector: Any = trainer._checkpoint_connector
    connector.dump_checkpoint = partial(_dump_if_finite, connector)  # It has to be picklable.


def _dump_if_finite(connector: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    trainer = connector.trainer
    require_finite(trainer.lightning_module, f"the checkpoint of step {trainer.global_step:,}")
    return type(connector).dump_checkpoint(connector, *args, **kwargs)


def is_logged_step(trainer: Trainer) -> bool:
    """Whether Lightning writes a row after this batch, for which it waits for the device."""
    accumulating = trainer.fit_loop._should_accumulate()
    return trainer._logger_connector.should_update_logs and not accumulating


def logged_sums(trainer: Trainer) -> list[Metric]:
    """The accumulators behind `self.log(tensor, on_epoch=True)` in training."""
    results = trainer.fit_loop.epoch_loop._results.values()
    return [result for result in results if result.meta.on_epoch and result.is_tensor]


def initial_state(metric: Metric) -> dict[str, Any]:
    return metric._defaults


def forget_batch_end_values(trainer: Trainer) -> None:
    """Lightning repeats a value in every row until it is logged anew."""
    for result in trainer.fit_loop.epoch_loop._results.values():
        if result.meta.fx == "on_train_batch_end":
            result._forward_cache = None


def averaged_module(averaging: WeightAveraging) -> nn.Module | None:
    return None if averaging._average_model is None else averaging._average_model.module


def swap_average(averaging: WeightAveraging, trainer: Trainer) -> None:
    averaging._swap_models(trainer.lightning_module)


def drop_average(averaging: WeightAveraging) -> None:
    averaging._average_model = None
