"""One LightningModule per task."""

from typing import TYPE_CHECKING

import relit.models.pixel  # noqa: F401  Lets transformers' Auto classes read pixel exports.
from relit.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from relit.models.loading import Pretrained
    from relit.tasks.handshake import ModelInfo

    from .base import BaseModule
    from .causal_lm import CausalLMModule
    from .core.evaluation import Evaluated, Summary
    from .core.losses import Term
    from .pixel_classifier import PixelClassifierModule
    from .pixel_lm import PixelLMModule
    from .pixel_mae import PixelMAEModule
    from .qa import QAModule
    from .seq2seq import Seq2SeqModule
    from .text_classifier import TextClassifierModule
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "BaseModule",
    "CausalLMModule",
    "Evaluated",
    "ModelInfo",
    "PixelClassifierModule",
    "PixelLMModule",
    "PixelMAEModule",
    "Pretrained",
    "QAModule",
    "Seq2SeqModule",
    "Summary",
    "Term",
    "TextClassifierModule",
]
