"""One DataModule per task, and the loader and splits beneath them."""

from relit.datamodules.base import BaseDataModule
from relit.datamodules.loader import ResumableLoader
from relit.datamodules.qa import QADataModule
from relit.datamodules.splits import split_subsets

__all__ = ["BaseDataModule", "QADataModule", "ResumableLoader", "split_subsets"]
