"""Callbacks. Each works on any LightningModule."""

from relit.callbacks.epoch_weights import EpochWeights
from relit.callbacks.freeze_backbone import FreezeBackbone
from relit.callbacks.freeze_embeddings import FreezeEmbeddings
from relit.callbacks.grad_norm_logger import GradNormLogger
from relit.callbacks.image_logger import ImageLogger
from relit.callbacks.lr_schedule import LRSchedule
from relit.callbacks.min_lr_cosine import MinLRCosine
from relit.callbacks.requeue import Requeue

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
