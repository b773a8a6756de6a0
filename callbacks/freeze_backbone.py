"""Freezes the body of a model for the start of training."""

from lightning.pytorch import LightningModule
from torch import nn

from .freeze import Freeze


class FreezeBackbone(Freeze):
    """Freezes a model's body, so that only its head trains at first.

    A head tied to the body's embeddings freezes with them. Dropout and batch-norm statistics keep
    running.

    It prints what it froze.

    Args:
        backbone: A submodule's dotted name in the LightningModule or else in its `.model`, such
            as `model.bert.encoder` or `bert.encoder`. By default, the transformers base model.
        freeze_epochs: How long to freeze. 0.5 of an epoch of 100 steps thaws after step 50.

    Raises:
        RelitError: If there is no such submodule, or nothing would be left to train.
    """

    def __init__(self, backbone: str | None = None, freeze_epochs: float = 1.0) -> None:
        super().__init__(freeze_epochs)
        self.backbone = backbone

    def _find(self, pl_module: LightningModule) -> list[nn.Module]:
        modules = dict(pl_module.named_modules(remove_duplicate=False))
        del modules[""]
        if self.backbone is None:
            found = _base_models(pl_module)
            missing = "transformers model"
        else:
            names = (self.backbone, f"model.{self.backbone}")
            found = [modules[name] for name in names if name in modules][:1]
            missing = f"submodule {self.backbone!r}"
        if not found:
            choices = [
                name
                for name, module in modules.items()
                if name.count(".") < 3 and next(module.parameters(), None) is not None
            ]
            raise self._error(
                f"{type(pl_module).__name__} has no {missing}; set `backbone` to a name such as "
                + ", ".join(sorted(choices, key=lambda name: name.count("."))[:10])
            )
        return found


def _base_models(module: nn.Module) -> list[nn.Module]:
    """The bodies of the outermost transformers models."""
    from transformers import PreTrainedModel  # slow to import

    if not isinstance(module, PreTrainedModel):
        return [found for child in module.children() for found in _base_models(child)]
    head = module.get_output_embeddings()
    if module.base_model is module and head is not None:
        # T5 keeps its body's parts beside its head, with no module around them.
        return [child for child in module.children() if head not in child.modules()]
    return [module.base_model]
