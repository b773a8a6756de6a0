"""A tiny BERT and a few questions, made on the spot."""

import json
import random
import string

import torch
import yaml
from transformers import BertConfig, BertForQuestionAnswering, BertTokenizer

WORDS = ("red", "green", "blue", "river", "stone", "cloud", "north", "south", "salt", "iron")
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
WINDOWS = {"max_length": 24, "overlap": 6}


def tokenizer():
    letters = [*string.ascii_lowercase, *(f"##{c}" for c in string.ascii_lowercase)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "?", ".", "after", *WORDS, *letters]
    return BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})


def save_model(folder, **settings):
    words = tokenizer()
    sizes = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": 64}
    config = BertConfig(
        vocab_size=len(words), num_hidden_layers=1, num_attention_heads=2, **sizes | settings
    )
    torch.manual_seed(0)
    BertForQuestionAnswering(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def questions(count, seed=0, longest=14):
    """Contexts of uneven length; up to 14 words fit one window."""
    rng, records = random.Random(seed), []
    for number in range(count):
        words = rng.choices(WORDS, k=rng.randint(3, longest))
        at = rng.randrange(1, len(words))
        records.append(
            {
                "id": f"q{seed}-{number}",
                "question": f"after {words[at - 1]}?",
                "context": " ".join(words),
                "answers": {"text": [words[at]], "answer_start": [len(" ".join(words[:at])) + 1]},
            }
        )
    return records


def write_config(folder, model=None, data=None, trainer=None, **top):
    """A config for a run of 2 epochs of 5 steps in `folder`/run; returns arguments to use it."""
    sets = {"train": questions(18), "val": questions(5, seed=1), "test": questions(5, seed=2)}
    files = {name: write_jsonl(folder / f"{name}.jsonl", sets[name]) for name in sets}
    model = {"pretrained": save_model(folder / "bert"), "lr": 1e-2} | (model or {})
    data = files | WINDOWS | {"batch_size": 4} | (data or {})
    defaults = {"default_root_dir": str(folder / "run"), "max_epochs": 2, "log_every_n_steps": 1}
    config = top | {
        "model": {"class_path": "QAModule", "init_args": model},
        "data": {"class_path": "QADataModule", "init_args": data},
        "trainer": defaults | {"accelerator": "cpu"} | (trainer or {}),
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return "--config", folder / "config.yaml"


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return str(path)
