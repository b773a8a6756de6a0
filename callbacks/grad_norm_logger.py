"""Gradient norms, one per parameter."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from relit.run.store.tensors import is_sharded

from .sharding import refuse_sharding


class GradNormLogger(Callback):
    """Logs `grad_norm_<parameter>`: the L2 norm after accumulation and unscaling, before clipping.

    Norms are computed only on the steps that `log_every_n_steps` logs. Frozen parameters are left
    out, and a parameter that the step did not use has norm 0.
    """

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refuse_sharding(self, trainer)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if not _is_logged_step(trainer, pl_module):
            return
        stepped = {weight for group in optimizer.param_groups for weight in group["params"]}
        scale = _remaining_loss_scale(trainer, optimizer)
        for name, weight in pl_module.named_parameters():
            if weight.requires_grad and weight in stepped:
                # batch_size is unused on steps, but a module fed by `dataloader_iter` demands it.
                pl_module.log(f"grad_norm_{name}", _norm(weight) / scale, batch_size=1)


def _is_logged_step(trainer: Trainer, pl_module: LightningModule) -> bool:
    every: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
    if not every:
        return False
    if not pl_module.automatic_optimization:
        return True  # rows follow batches there, which global_step does not count
    due = (trainer.global_step + 1) % every == 0
    return due or trainer.should_stop or bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def _remaining_loss_scale(trainer: Trainer, optimizer: Optimizer) -> Tensor | float:
    """The fp16 loss scale, if it is still in the gradients: fused optimisers unscale in `step`."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is None or not scaler.is_enabled():
        return 1.0
    # The scaler has no public way to tell, and the optimiser's kind does not: a plugin or a hook
    # may have unscaled for a fused one.
    if scaler._per_optimizer_states[id(optimizer)]["stage"] is not OptState.READY:
        return 1.0
    # Unlike get_scale(), this does not wait for the device.
    return scaler.scale(torch.ones((), device=trainer.strategy.root_device))


def _norm(weight: nn.Parameter) -> Tensor:
    # Leaving an unused weight out would make Lightning log its previous value again.
    gradient = weight.grad
    if gradient is None:
        gradient = torch.zeros((), dtype=weight.dtype, device=weight.device)
    if gradient.is_sparse:
        gradient = gradient.coalesce().values()
    at_least_32_bits = torch.promote_types(gradient.dtype, torch.float32)
    norm = torch.linalg.vector_norm(gradient, dtype=at_least_32_bits)
    return norm.full_tensor() if is_sharded(norm) else norm
