"""A tiny base on disk, and settings for adapters on it."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import tiny_causal

LORA = {"r": 2, "lora_alpha": 6, "target_modules": "all-linear"}
TEXTS = tiny_causal.texts(11)


def save_base(folder, config=tiny_causal.LLAMA, seed=7):
    """Its seed is no run's, so that a base which was silently made anew would show."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).save_pretrained(folder)
    tiny_causal.tokenizer().save_pretrained(folder)
    return str(folder)
