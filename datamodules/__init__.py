"""One DataModule per task, and the loader and splits beneath them."""

from typing import TYPE_CHECKING

from relit.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from relit.tasks.handshake import DataInfo

    from .base import BaseDataModule
    from .causal_lm import CausalLMDataModule
    from .chat import ChatDataModule
    from .image import ImageDataModule
    from .loader import ResumableLoader
    from .qa import QADataModule
    from .screenshot import ScreenshotDataModule
    from .seq2seq import Seq2SeqDataModule
    from .splits import split_subsets
    from .task import TaskDataModule
    from .text_classifier import TextClassifierDataModule
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "BaseDataModule",
    "CausalLMDataModule",
    "ChatDataModule",
    "DataInfo",
    "ImageDataModule",
    "QADataModule",
    "ResumableLoader",
    "ScreenshotDataModule",
    "Seq2SeqDataModule",
    "TaskDataModule",
    "TextClassifierDataModule",
    "split_subsets",
]
