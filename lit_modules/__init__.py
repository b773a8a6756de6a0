"""One LightningModule per task."""

from .causal_lm import CausalLMModule
from .pixel_classifier import PixelClassifierModule
from .pixel_lm import PixelLMModule
from .pixel_mae import PixelMAEModule
from .qa import QAModule
from .seq2seq import Seq2SeqModule

__all__ = [
    "CausalLMModule",
    "PixelClassifierModule",
    "PixelLMModule",
    "PixelMAEModule",
    "QAModule",
    "Seq2SeqModule",
]
