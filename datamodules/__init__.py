"""One DataModule per task, and the loader and splits beneath them."""

from .base import BaseDataModule
from .causal_lm import CausalLMDataModule
from .image import ImageDataModule
from .loader import ResumableLoader
from .qa import QADataModule
from .screenshot import ScreenshotDataModule
from .seq2seq import Seq2SeqDataModule
from .splits import split_subsets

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
