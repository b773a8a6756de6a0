"""The auxiliary loss that keeps the experts of a mixture-of-experts model evenly used."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from relit.runtime.log import log


@dataclass(frozen=True)
class Router:
    """A model's routing settings: experts per token, and its loss's weight in the total."""

    top_k: int
    loss_weight: float

    @classmethod
    def of(cls, model: Any) -> "Router | None":
        """None unless the model's config asks for the loss, with `output_router_logits`."""
        if (config := _routing_config(model)) is None:
            return None

        def setting(*names: str) -> Any:
            values = (getattr(owner, name, None) for owner in (model, config) for name in names)
            return next((value for value in values if value is not None), None)

        top_k = setting("num_experts_per_tok")
        weight = setting("router_aux_loss_coef", "aux_loss_coef")
        if top_k is None or weight is None:
            log.warning(
                f"{type(model).__name__} has output_router_logits, but no num_experts_per_tok or "
                "router_aux_loss_coef, so its router's loss is not trained"
            )
            return None
        return cls(top_k, weight)

    def logits(self, result: Any) -> Tensor:
        """A model's result -> [all positions of its batch, layers, experts]."""
        return torch.stack([layer.flatten(0, -2) for layer in result.router_logits], dim=1)

    def loss(self, logits: Tensor) -> Tensor:
        """The Switch Transformer's balancing loss of [tokens, layers, experts], as transformers'.

        The model's own `aux_loss` covers one call, and a micro-batch may take several.
        """
        probabilities = logits.flatten(0, 1).float().softmax(dim=1)
        chosen = probabilities.detach().topk(self.top_k, dim=1).indices
        load = torch.zeros_like(probabilities).scatter_(1, chosen, 1.0).mean(dim=0)
        return (load * probabilities.mean(dim=0)).sum() * len(load)

    def check(self, model: Any, result: Any) -> None:
        """Warn if the model's own loss, in the `result` for one unpadded row, is another one."""
        own, loss = getattr(result, "aux_loss", None), self.loss(self.logits(result))
        if not (isinstance(own, Tensor) and torch.isclose(own.float(), loss, rtol=0.02)):
            log.warning(
                f"{type(model).__name__} defines its router's loss differently; relit trains the "
                "Switch Transformer's, as for Mixtral"
            )


@contextmanager
def without_router_loss(model: Any) -> Iterator[None]:
    """transformers would compute the loss while generating too, and fail on the cached tokens."""
    if (config := _routing_config(model)) is None:
        yield
        return
    config.output_router_logits = False
    try:
        yield
    finally:
        config.output_router_logits = True


def _routing_config(model: Any) -> Any:
    config: Any = getattr(model, "config", None)
    if hasattr(config, "get_text_config"):
        config = config.get_text_config(decoder=True)
    return config if getattr(config, "output_router_logits", False) else None
