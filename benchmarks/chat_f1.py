"""Held-out F1 of SmolLM2-135M-Instruct on SQuAD as conversations, before and after LoRA.

python benchmarks/chat_f1.py train-v1.1.json dev-v1.1.json
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from lightning import Trainer, seed_everything

import relit
from relit.callbacks import MinLRCosine
from relit.datamodules import ChatDataModule
from relit.lit_modules import CausalLMModule
from relit.metrics import SQuADv1

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = 4
LONGEST_PARAGRAPH = 500


def paragraphs(path: Path, count: int) -> list[dict[str, Any]]:
    """A seeded sample of the short ones, which a CPU gets through quickly."""
    articles = json.loads(path.read_bytes())["data"]
    found = (paragraph for article in articles for paragraph in article["paragraphs"])
    short = [one for one in found if one["qas"] and len(one["context"]) <= LONGEST_PARAGRAPH]
    return random.Random(0).sample(short, count)


def conversation(paragraph: dict[str, Any]) -> list[dict[str, str]]:
    messages = []
    for qa in paragraph["qas"][:TURNS]:
        opening = (
            "" if messages else f"Answer with words from the text.\n\n{paragraph['context']}\n\n"
        )
        messages.append({"role": "user", "content": opening + qa["question"]})
        messages.append({"role": "assistant", "content": qa["answers"][0]["text"]})
    return messages


def f1_scores(module: CausalLMModule, held_out: list[dict[str, Any]]) -> list[float]:
    """One question of each paragraph, at each position in turn, after the right earlier answers."""
    prompts, references = [], []
    for number, paragraph in enumerate(held_out):
        turn = number % len(paragraph["qas"][:TURNS])
        prompts.append(conversation(paragraph)[: 2 * turn + 1])
        references.append([answer["text"] for answer in paragraph["qas"][turn]["answers"]])
    answers = module.chat(prompts, max_new_tokens=24, do_sample=False)
    pairs = zip(answers, references, strict=True)
    return [float(SQuADv1()([answer], [right])["f1"]) for answer, right in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("dev", type=Path)
    parser.add_argument("--conversations", type=int, default=32, help="to train on")
    parser.add_argument("--questions", type=int, default=40, help="to score")
    options = parser.parse_args()
    records = [
        {"messages": conversation(p)} for p in paragraphs(options.train, options.conversations)
    ]
    held_out = paragraphs(options.dev, options.questions)

    seed_everything(0)
    # New adapters add nothing to the network's outputs, so this first score is the base model's.
    module = CausalLMModule(
        MODEL, lr=1e-3, lora={"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
    )
    before = f1_scores(module, held_out)
    print(f"F1 before: {statistics.mean(before):.1f}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            default_root_dir=Path(folder, "run"),
            max_epochs=1,
            gradient_clip_val=1.0,
            callbacks=[MinLRCosine(warmup_ratio=0.1, min_lr=1e-4)],
        )
        relit.fit(trainer, module, ChatDataModule(records, batch_size=2, cache_dir=folder))
        after = f1_scores(CausalLMModule(Path(folder, "run", "model")), held_out)
    gains = [new - old for old, new in zip(before, after, strict=True)]
    error = statistics.stdev(gains) / len(gains) ** 0.5
    print(
        f"F1 of the merged export after {trainer.global_step} steps: {statistics.mean(after):.1f}"
    )
    print(f"gain: {statistics.mean(gains):.1f}, with a standard error of {error:.1f}")
    print(f"CPU seconds: {time.process_time():.0f}")


if __name__ == "__main__":
    main()
