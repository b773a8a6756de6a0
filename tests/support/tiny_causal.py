"""Tiny decoders, uneven sequences and a quiet trainer, made on the spot."""

import random

import torch
from lightning import Trainer
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from relit.lit_modules import CausalLMModule
from tests.support.processes import layout

WORDS = ["red", "green", "blue", "river", "stone", "cloud", "north", "south", "one", "two", "three"]
WORDS += ["salt", "iron", "wind", "rain"]
VOCABULARY = len(WORDS) + 2
EOS, UNKNOWN = 0, 1
_SHARED = {"vocab_size": VOCABULARY, "bos_token_id": EOS, "eos_token_id": EOS}
# Large initial weights, so that outputs depend clearly on the context.
_SHARED |= {"initializer_range": 0.3}
GPT2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 16} | _SHARED
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
LLAMA = _SHARED | {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 16,
}


def tokenizer():
    """Pads with its end token, as people set up GPT-2."""
    ids = {word: number for number, word in enumerate(["<end>", "<unk>", *WORDS])}
    backend = Tokenizer(models.WordLevel(ids, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<end>", "pad_token": "<end>", "bos_token": "<end>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", **special)


def module(config=GPT2 | NO_DROPOUT, **options):
    torch.manual_seed(0)
    return CausalLMModule(config, **{"tokenizer": tokenizer()} | options)


def texts(count, longest=14, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for _ in range(count)]


def ids_of(text):
    return [WORDS.index(word) + 2 if word in WORDS else UNKNOWN for word in text.split()]


def trainer(folder, **options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return Trainer(default_root_dir=folder, **layout() | quiet | options)
