"""Callbacks. Each works on any LightningModule."""

from .epoch_weights import EpochWeights
from .freeze_backbone import FreezeBackbone
from .freeze_embeddings import FreezeEmbeddings
from .grad_norm_logger import GradNormLogger
from .image_logger import ImageLogger
from .lr_schedule import LRSchedule
from .min_lr_cosine import MinLRCosine
from .requeue import Requeue

__all__ = [
    "EpochWeights",
    "FreezeBackbone",
    "FreezeEmbeddings",
    "GradNormLogger",
    "ImageLogger",
    "LRSchedule",
    "MinLRCosine",
    "Requeue",
]
