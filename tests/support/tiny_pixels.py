"""Tiny pixel models, and texts of uneven length."""

import random

import lightning
import torch

from relit.datamodules import ScreenshotDataModule
from relit.lit_modules import PixelLMModule, PixelMAEModule

WORDS = ["red", "green", "blue", "river", "stone", "cloud", "north", "south", "salt", "iron"]
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
MAE = {
    "model_type": "relit_pixel_mae",
    "image_width": 1024,
    "text_max_positions": 256,
    **{part + name: size for part in ("", "decoder_", "text_") for name, size in SIZES.items()},
}
PHOTO = MAE | {"image_height": 32, "image_width": 32, "patch_size": 8, "text_decoder": False}
LLAMA = {"model_type": "llama", **SIZES}
LM = {"model_type": "relit_pixel_lm", "image_width": 256, "text_config": LLAMA}


def mae(config=None, **options):
    torch.manual_seed(0)
    return PixelMAEModule(MAE | (config or {}), **{"tokenizer": "bytes"} | options)


def lm(config=None, **options):
    torch.manual_seed(0)
    return PixelLMModule(LM | (config or {}), **{"tokenizer": "bytes"} | options)


def texts(count, seed=0):
    rng = random.Random(seed)
    return [{"text": " ".join(rng.choices(WORDS, k=rng.randint(1, 9)))} for _ in range(count)]


def labelled(count, labels=("thin", "wide"), seed=0):
    """The class shows at a glance: each has its own letter."""
    rng = random.Random(seed)
    kinds = [number % len(labels) for number in range(count)]
    return [{"text": "iMo"[kind] * rng.randint(4, 9), "label": labels[kind]} for kind in kinds]


def trainer(folder, **options):
    quiet = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "logger")
    defaults = dict.fromkeys(quiet, False) | {"num_sanity_val_steps": 0, "accelerator": "cpu"}
    return lightning.Trainer(default_root_dir=folder, **defaults | options)


def attached(module, data, stage="fit"):
    """`data` after its handshake with `module`, without running anything."""
    data.trainer = trainer(".")
    data.trainer.strategy.connect(module)
    data.trainer.state.fn = stage
    data.setup(stage)
    return data


def examples(module, records, **options):
    """The validation examples of `records`, in order, as one batch."""
    data = ScreenshotDataModule(val=records, batch_size=1000, **options)
    return next(iter(attached(module, data, "validate").val_dataloader()))
