"""One LightningModule per task."""

from relit.lit_modules.causal_lm import CausalLMModule
from relit.lit_modules.qa import QAModule
from relit.lit_modules.seq2seq import Seq2SeqModule

__all__ = ["CausalLMModule", "QAModule", "Seq2SeqModule"]
