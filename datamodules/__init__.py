"""One DataModule per task, and the loader and splits beneath them."""

from relit.datamodules.base import BaseDataModule
from relit.datamodules.causal_lm import CausalLMDataModule
from relit.datamodules.loader import ResumableLoader
from relit.datamodules.qa import QADataModule
from relit.datamodules.seq2seq import Seq2SeqDataModule
from relit.datamodules.splits import split_subsets

__all__ = [
    "BaseDataModule",
    "CausalLMDataModule",
    "QADataModule",
    "ResumableLoader",
    "Seq2SeqDataModule",
    "split_subsets",
]
