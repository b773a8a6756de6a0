"""One DataModule per task, and the loader and splits beneath them."""

from relit.datamodules.splits import split_subsets

__all__ = ["split_subsets"]
