"""Freezes the embeddings for the start of training."""

from contextlib import suppress

from lightning.pytorch import LightningModule
from torch import nn

from .freeze import Freeze


class FreezeEmbeddings(Freeze):
    """Freezes every embedding table, and whatever a model's `get_input_embeddings()` returns.

    Position and token-type tables are included. An output layer tied to a table freezes with it.

    It prints what it froze.

    Args:
        freeze_epochs: How long to freeze. 0.5 of an epoch of 100 steps thaws after step 50.

    Raises:
        RelitError: If there is no embedding, or nothing would be left to train.
    """

    def __init__(self, freeze_epochs: float = 1.0) -> None:
        super().__init__(freeze_epochs)

    def _find(self, pl_module: LightningModule) -> list[nn.Module]:
        tables = [m for m in pl_module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        found = [*tables, *_input_embeddings(pl_module)]
        if not found:
            raise self._error(
                f"{type(pl_module).__name__} has no nn.Embedding and no get_input_embeddings(); "
                "name the module to freeze with FreezeBackbone"
            )
        return found


def _input_embeddings(module: nn.Module) -> list[nn.Module]:
    """What the outermost models that declare their input embeddings declare."""
    declare = getattr(module, "get_input_embeddings", None)
    # Every transformers model has the method; one that has no embeddings raises.
    with suppress(NotImplementedError):
        if declare and isinstance(declared := declare(), nn.Module):
            return [declared]
    return [found for child in module.children() for found in _input_embeddings(child)]
