"""The check that keeps a diverged model from replacing a good one on disk."""

from torch import nn
from torch.nn.parameter import is_lazy

from relit.runtime.errors import RelitError


def require_finite(module: nn.Module, what: object) -> None:
    """Fixed weights and buffers are exempt, as they may be masks of minus infinity."""
    for name, weight in module.named_parameters():
        if weight.requires_grad and not is_lazy(weight) and not weight.isfinite().all():
            raise RelitError(
                f"training has diverged: the weight {name} is not finite, so {what} was not "
                "written. Earlier checkpoints are intact; try a lower learning rate"
            )
