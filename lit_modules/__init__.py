"""One LightningModule per task."""

from relit.lit_modules.causal_lm import CausalLMModule
from relit.lit_modules.pixel_classifier import PixelClassifierModule
from relit.lit_modules.pixel_lm import PixelLMModule
from relit.lit_modules.pixel_mae import PixelMAEModule
from relit.lit_modules.qa import QAModule
from relit.lit_modules.seq2seq import Seq2SeqModule

__all__ = [
    "CausalLMModule",
    "PixelClassifierModule",
    "PixelLMModule",
    "PixelMAEModule",
    "QAModule",
    "Seq2SeqModule",
]
