"""Tiny encoder-decoders and decoders, and pairs for them, made on the spot."""

import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    PreTrainedTokenizerFast,
)

WORDS = ["red", "green", "blue", "river", "stone", "cloud", "north", "south"]
TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "reverse", "=", *WORDS]
END = TOKENS.index("</s>")
SHAPES = {
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.5},
    "llama": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "initializer_range": 0.5,
    },
    "t5": {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 16,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
        "initializer_factor": 3.0,
    },
    "bart": {
        "d_model": 16,
        "init_std": 0.5,
        "pad_token_id": 0,
        **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 16 for side in ("encoder", "decoder")},
    },
}
DECODERS = ("gpt2", "llama")
_DROPOUTS = {
    "gpt2": ["resid_pdrop", "embd_pdrop", "attn_pdrop"],
    "t5": ["dropout_rate"],
    "bart": ["dropout"],
    "llama": ["attention_dropout"],
}


def network(kind, dropout=0.0, **settings):
    torch.manual_seed(1)
    tokens = {"vocab_size": len(TOKENS), "bos_token_id": 1, "eos_token_id": END}
    dropouts = dict.fromkeys(_DROPOUTS[kind], dropout)
    config = AutoConfig.for_model(kind, **tokens | SHAPES[kind] | dropouts | settings)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    return auto.from_config(config).eval()


def tokenizer(kind):
    """With each family's special tokens. The decoders pad with their end token."""
    words = Tokenizer(models.WordLevel({token: n for n, token in enumerate(TOKENS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = {"gpt2": "$A", "llama": "<s> $A", "t5": "$A </s>", "bart": "<s> $A </s>"}[kind]
    words.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 1), ("</s>", END)]
    )
    pad = "</s>" if kind in DECODERS else "<pad>"
    return PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", unk_token="<unk>", pad_token=pad
    )


def text_options(kind):
    return {"prefix": "reverse "} | ({"separator": " ="} if kind in DECODERS else {})


def pairs(count, seed=0, longest=9):
    """Sources of uneven length, with their words reversed as targets."""
    rng = random.Random(seed)
    drawn = [rng.choices(WORDS, k=rng.randint(1, longest)) for _ in range(count)]
    return [{"source": " ".join(words), "target": " ".join(words[::-1])} for words in drawn]


def alone(model, prompt, settings):
    """transformers' new tokens for one prompt, without the end token."""
    ids = torch.tensor([prompt])
    out = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0].tolist()
    new = out[1 if model.config.is_encoder_decoder else len(prompt) :]
    return new[:-1] if new[-1] == END else new
