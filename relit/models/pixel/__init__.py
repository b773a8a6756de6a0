"""The networks of the pixel models. `PatchBatch` describes their input.

Importing this package lets `AutoConfig` and `AutoModel` read their exports.
"""

from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from relit.models.pixel.batch import Loss, PatchBatch
from relit.models.pixel.config import ADDED_TOKENS, PatchConfig, PixelLMConfig, PixelMAEConfig
from relit.models.pixel.lm import PixelLM
from relit.models.pixel.mae import PixelClassifier, PixelMAE
from relit.models.pixel.vit_mae import export_vit_mae, from_vit_mae, vit_mae_obstacle

__all__ = [
    "ADDED_TOKENS",
    "Loss",
    "PatchBatch",
    "PatchConfig",
    "PixelClassifier",
    "PixelLM",
    "PixelLMConfig",
    "PixelMAE",
    "PixelMAEConfig",
    "export_vit_mae",
    "from_vit_mae",
    "vit_mae_obstacle",
]

AutoConfig.register(PixelMAEConfig.model_type, PixelMAEConfig)
AutoConfig.register(PixelLMConfig.model_type, PixelLMConfig)
AutoModel.register(PixelMAEConfig, PixelMAE)
AutoModel.register(PixelLMConfig, PixelLM)
AutoModelForSequenceClassification.register(PixelMAEConfig, PixelClassifier)
