"""The training loss of the modules that predict tokens."""

from typing import Any

from torch import Tensor

from ..base import BaseModule
from .losses import Term


class LanguageModule(BaseModule):
    """Trains on the `ScoredTokens` that its `forward` returns."""

    label_smoothing: float

    def loss_terms(self, batch: Any) -> dict[str, Term]:
        scored = self(batch)
        count = sum(scored.counts)
        terms = {"loss": Term(scored.loss(self.label_smoothing), count)}
        if scored.router is not None:
            # This loss belongs to a whole micro-batch, which weighs as much as its targets do.
            self.term_weights.setdefault("router_loss", scored.router.loss_weight)
            terms["router_loss"] = Term(scored.router.loss(scored.router_logits) * count, count)
        return terms

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        # A DataModule knows nothing of routers, so their term takes the count of the targets.
        counted = {
            name: {"router_loss": batch[name]["loss"], **batch[name]}
            for name in ("counts", "step_counts")
            if "loss" in batch.get(name, ())
        }
        return super().training_step({**batch, **counted} if counted else batch, batch_idx)
