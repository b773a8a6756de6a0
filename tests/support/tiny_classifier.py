"""Tiny text classifiers and taggers, and labelled texts of uneven length."""

import random

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from tests.support import tiny_qa

TAGS = ["O", "B-COLOUR", "B-WAY"]
_DROPOUTS = ("dropout", "pdrop")


def network(kind="bert", auto=AutoModelForSequenceClassification, dropout=False, **settings):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "num_key_value_heads": 2, "hidden_dim": 32}
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    config = AutoConfig.for_model(
        kind, vocab_size=80, initializer_range=0.2, **sizes | ids | settings
    )
    for name, value in config.to_dict().items():
        if isinstance(value, float) and any(word in name for word in _DROPOUTS) and not dropout:
            setattr(config, name, 0.0)
    torch.manual_seed(0)
    return auto.from_config(config)


def save(folder, model):
    model.save_pretrained(folder)
    tiny_qa.tokenizer().save_pretrained(folder)
    return str(folder)


def texts(count, seed=0, labels=("cold", "mild", "warm")):
    """Every third has a pair. The label follows from the first word."""
    rng, records = random.Random(seed), []
    for number in range(count):
        words = [
            tiny_qa.WORDS[number % len(labels)],
            *rng.choices(tiny_qa.WORDS, k=rng.randrange(12)),
        ]
        records.append({"text": " ".join(words), "label": labels[number % len(labels)]})
        if rng.random() < 1 / 3:
            records[-1]["text_pair"] = " ".join(rng.choices(tiny_qa.WORDS, k=rng.randint(1, 5)))
    return records


def sentences(count, seed=0):
    """Words with their `TAGS`. The tokenizer spells "fog" out, in three tokens."""
    rng = random.Random(seed)
    tag_of = dict.fromkeys(("red", "green", "blue"), TAGS[1]) | {"north": TAGS[2], "fog": TAGS[2]}
    drawn = (rng.choices([*tiny_qa.WORDS, "fog"], k=rng.randint(1, 12)) for _ in range(count))
    return [{"words": words, "tags": [tag_of.get(w, "O") for w in words]} for words in drawn]
