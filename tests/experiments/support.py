"""A config for a tiny text classifier, to sweep over."""

import json

import yaml

from tests.support import tiny_classifier


def write_config(folder, name="text", **sections):
    records = (json.dumps(record) + "\n" for record in tiny_classifier.texts(40))
    (folder / "train.jsonl").write_text("".join(records))
    if not (folder / "bert").exists():
        tiny_classifier.save(folder / "bert", tiny_classifier.network(dropout=True))
    data = {"train": "train.jsonl", "val_fraction": 0.25, "test_fraction": 0.25, "batch_size": 4}
    config = {
        "model": {"class_path": "TextClassifierModule", "init_args": {"pretrained": "bert"}},
        "data": {"class_path": "TextClassifierDataModule", "init_args": data | {"seed": 5}},
        "trainer": {"default_root_dir": "runs", "max_epochs": 1, "accelerator": "cpu"},
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(config | sections))
    return f"--config={name}.yaml"
