"""One DataModule per task, and the loader and splits beneath them."""

from relit.datamodules.base import BaseDataModule
from relit.datamodules.causal_lm import CausalLMDataModule
from relit.datamodules.image import ImageDataModule
from relit.datamodules.loader import ResumableLoader
from relit.datamodules.qa import QADataModule
from relit.datamodules.screenshot import ScreenshotDataModule
from relit.datamodules.seq2seq import Seq2SeqDataModule
from relit.datamodules.splits import split_subsets

__all__ = [
    "BaseDataModule",
    "CausalLMDataModule",
    "ImageDataModule",
    "QADataModule",
    "ResumableLoader",
    "ScreenshotDataModule",
    "Seq2SeqDataModule",
    "split_subsets",
]
