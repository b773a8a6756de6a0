"""The figures of docs/causal-lm.md.

python benchmarks/causal_lm.py perplexity wiki.test.raw     against a plain strided loop
python benchmarks/causal_lm.py frequency runs/code          a code run against word frequency
python benchmarks/causal_lm.py memory                       evaluation at one size and at ten times
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from lightning import Trainer

from relit.datamodules import CausalLMDataModule
from relit.lit_modules import CausalLMModule


def evaluate(module: CausalLMModule, **data: Any) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            accelerator="cpu", default_root_dir=folder, logger=False, enable_progress_bar=False
        )
        datamodule = CausalLMDataModule(cache_dir=folder, **data)
        return dict(trainer.test(module, datamodule, verbose=False)[0])


@torch.no_grad()
def perplexity(path: str, tokens: int = 2560, length: int = 1024, stride: int = 512) -> None:
    module = CausalLMModule("distilbert/distilgpt2")
    whole = module.tokenizer(Path(path).read_text(encoding="utf-8")[: 10 * tokens], verbose=False)
    text = module.tokenizer.decode(whole["input_ids"][:tokens])
    scores = evaluate(module, test=[{"text": text}], stride=stride, add_eos=False)

    ids = module.tokenizer(text, return_tensors="pt", verbose=False)["input_ids"]
    total, scored = 0.0, 1
    for start in range(0, ids.shape[1] - length + 1, stride):
        window = ids[:, start : start + length]
        labels = window.masked_fill(torch.arange(length) < scored - start, -100)
        total += module.model.eval()(window, labels=labels).loss.item() * (start + length - scored)
        scored = start + length
    assert scored == ids.shape[1] == tokens
    print(f"relit {scores['test_perplexity']:.6f}, loop {np.exp(total / (tokens - 1)):.6f}")


def frequency(run: str) -> None:
    options = yaml.safe_load(Path(run, "config.yaml").read_text())["data"]["init_args"]
    data = CausalLMDataModule(**options)
    train, test = (
        [token for row in loader.dataset for token in row["input_ids"][max(1, row["extended"]) :]]
        for loader in (data.train_dataloader(), data.test_dataloader())
    )
    unknown = data._tokenizer.unk_token_id
    commonest = Counter(token for token in train if token != unknown).most_common(10)
    reciprocal = {token: 1 / rank for rank, (token, _) in enumerate(commonest, 1)}
    baseline = 100 * sum(reciprocal.get(token, 0) for token in test) / len(test)
    model = json.loads(Path(run, "test_results.json").read_text())["test_mrr"]
    print(f"{len(train):,} training and {len(test):,} test targets, {len(data._tokenizer):,} words")
    print(f"MRR@10: model {model:.2f}, frequency {baseline:.2f}")


def _peak(windows: int, length: int = 256, vocabulary: int = 50_257) -> None:
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": length}
    module = CausalLMModule({"model_type": "gpt2", "vocab_size": vocabulary, **sizes})
    rows = np.random.default_rng(0).integers(vocabulary, size=(windows, length))
    evaluate(module, test=[{"tokens": row} for row in rows], batch_size=8)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10  # Linux counts in KiB.
    logits = windows * length * vocabulary * 4 / 2**20
    print(f"{windows} windows: peak {peak:,.0f} MiB; all logits would take {logits:,.0f} MiB")


def memory() -> None:
    for windows in (16, 160):
        # A process each, as a peak cannot be reset.
        process = multiprocessing.get_context("fork").Process(target=_peak, args=(windows,))
        process.start()
        process.join()


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (perplexity, frequency, memory)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("path", nargs="*")
    arguments = parser.parse_args()
    measures[arguments.measure](*arguments.path)
