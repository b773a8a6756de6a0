"""The check that keeps a diverged model from replacing a good one on disk."""

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from relit.run.store.tensors import is_sharded, local
from relit.runtime import ranks
from relit.runtime.errors import RelitError


def require_finite(module: nn.Module, what: object) -> None:
    """Fixed weights and buffers are exempt, as they may be masks of minus infinity.

    For a sharded module it runs on all ranks, and all raise.
    """
    weights = {n: w for n, w in module.named_parameters() if w.requires_grad and not is_lazy(w)}
    spoilt = next((name for name, weight in weights.items() if not _is_finite(local(weight))), None)
    if any(map(is_sharded, weights.values())):
        spoilt = next(filter(None, ranks.gathered(spoilt)), None)
    if spoilt is not None:
        raise RelitError(
            f"training has diverged: the weight {spoilt} is not finite, so {what} was not "
            "written. Earlier checkpoints are intact; try a lower learning rate"
        )


def _is_finite(weight: Tensor) -> bool:
    """A sum is several times as quick, and is finite only if each of its terms is."""
    return bool(weight.detach().sum().isfinite() or weight.isfinite().all())
