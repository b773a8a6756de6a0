"""The work that speed.py times: each as relit does it, and as a Hugging Face script does.

Nothing here imports relit, as each side takes it from a checkout of its own.
"""

import importlib
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import sacrebleu
import torch
import transformers as hf
from PIL import Image

PREFIX = "translate English to German: "
GENERATION = {"num_beams": 1, "max_length": 128}


@dataclass
class Size:
    rounds: int
    batches: int  # In each round.


@dataclass
class Work:
    """relit takes `records` and Trainer `examples`, each in the order given here.

    They hold one round after another, and for training a warm-up batch before those.
    """

    batch_size: int
    records: list
    examples: list
    module: Callable
    datamodule: Callable
    model: Callable
    collator: Callable | None = None
    # For evaluation: from records and Trainer's predictions to a text for each.
    decode: Callable | None = None
    generation: dict = field(default_factory=dict)
    # With these adapters, TRL's SFTTrainer is the Trainer.
    lora: dict | None = None


def from_relit(path, *arguments, **options):
    package, name = path.split(".")
    return getattr(importlib.import_module(f"relit.{package}"), name)(*arguments, **options)


def sample(records, examples, batch_size, size, order):
    """A few batches that pad as those of the whole set would in this order.

    "file" and "sorted" take whole batches at even distances; relit gets the sorted ones shuffled.
    "random" takes single examples at even distances by length. They are dealt to the rounds in
    turn, and both sides get the same examples in a round.
    """
    rng, ranked = random.Random(0), list(range(len(records)))
    ours, theirs = [], []
    if order != "file":
        rng.shuffle(ranked)
        ours, theirs, ranked = ranked[:batch_size], ranked[:batch_size], ranked[batch_size:]
        ranked.sort(key=lambda at: len(examples[at]["input_ids"]))
    run = 1 if order == "random" else batch_size
    runs = size.rounds * size.batches * batch_size // run
    starts = [int((n + 0.5) / runs * (len(ranked) - run)) for n in range(runs)]
    for first in range(size.rounds):
        chosen = [at for start in starts[first :: size.rounds] for at in ranked[start:][:run]]
        shuffled = rng.sample(chosen, len(chosen))
        ours += chosen if order == "file" else shuffled
        theirs += shuffled if order == "random" else chosen
    return batch_size, [records[n] for n in ours], [examples[n] for n in theirs]


def question_answering(data: Path, size: Size, order: str) -> Work:
    training = order != "file"
    name = "distilbert/distilbert-base-" + ("uncased" if training else "cased-distilled-squad")
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    encode = partial(tokenizer, truncation="only_second", max_length=384)
    squad = json.loads((data / "squad/dev-v1.1.rebuilt.json").read_text(encoding="utf-8"))
    paragraphs = [p for article in squad["data"] for p in article["paragraphs"]]
    questions = [(qa, p["context"]) for p in paragraphs for qa in p["qas"]]
    records, examples = [], []
    for qa, context in questions[:: 5 if training else 1]:
        question = qa["question"].strip()
        encoded = encode(question, context)
        # Only the first window, so that a question is one example on both sides.
        context = context[: encoded.token_to_chars(len(encoded.input_ids) - 2).end]
        text, start = qa["answers"][0]["text"], qa["answers"][0]["answer_start"]
        if start + len(text) > len(context):
            continue
        record = {"id": qa["id"], "question": question, "context": context}
        records.append(record | {"answers": {"text": [text], "answer_start": [start]}})
        examples.append(
            {
                "input_ids": encoded.input_ids,
                "start_positions": encoded.char_to_token(0, start, 1) or 0,
                "end_positions": encoded.char_to_token(0, start + len(text) - 1, 1) or 0,
            }
        )
    if not training:  # Its batches take a fraction of the time.
        size = Size(size.rounds, 2 * size.batches)
    batch_size, records, examples = sample(records, examples, 16, size, order)
    offsets = {}
    for record in records:
        (encoded,) = encode(record["question"], record["context"]).encodings
        spans = zip(encoded.offsets, encoded.sequence_ids, strict=True)
        offsets[record["id"]] = [span if side == 1 else None for span, side in spans]

    def decode(records, logits):
        rows = zip(records, *logits, strict=True)
        return [best_span(r["context"], offsets[r["id"]], starts, ends) for r, starts, ends in rows]

    return Work(
        *(batch_size, records, examples),
        module=partial(from_relit, "lit_modules.QAModule", name),
        datamodule=partial(from_relit, "datamodules.QADataModule"),
        model=lambda: hf.AutoModelForQuestionAnswering.from_pretrained(name),
        collator=hf.DataCollatorWithPadding(tokenizer),
        decode=None if training else decode,
    )


def best_span(context, offsets, starts, ends):
    starts, ends = starts[: len(offsets)], ends[: len(offsets)]
    candidates = [(-np.inf, "")]
    for first in np.argsort(starts)[-20:]:
        for last in np.argsort(ends)[-20:]:
            if offsets[first] and offsets[last] and 0 <= last - first < 30:
                text = context[offsets[first][0] : offsets[last][1]]
                candidates.append((starts[first] + ends[last], text))
    return max(candidates)[1]


def translation(data: Path, size: Size, order: str) -> Work:
    training = order != "file"
    name = "google-t5/t5-small"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    sources, targets = (
        (data / f"wmt14/newstest2014.{side}").read_text(encoding="utf-8").rstrip("\n").split("\n")
        for side in ("en", "de")
    )
    records = [{"source": s, "target": t} for s, t in zip(sources, targets, strict=True)]
    examples = [dict(tokenizer(PREFIX + r["source"], text_target=r["target"])) for r in records]
    batch_size, records, examples = sample(records, examples, 32, size, order)

    def decode(records, ids):
        texts = tokenizer.batch_decode(np.maximum(ids, 0), skip_special_tokens=True)
        sacrebleu.corpus_bleu(texts, [[record["target"] for record in records]])
        return texts

    return Work(
        *(batch_size, records, examples),
        module=partial(
            from_relit, "lit_modules.Seq2SeqModule", name, generation=GENERATION, scorers=["bleu"]
        ),
        datamodule=partial(from_relit, "datamodules.Seq2SeqDataModule", prefix=PREFIX),
        model=lambda: hf.AutoModelForSeq2SeqLM.from_pretrained(name),
        collator=hf.DataCollatorForSeq2Seq(tokenizer),
        decode=None if training else decode,
        generation={} if training else GENERATION,
    )


def causal_lm(data: Path, size: Size) -> Work:
    name, length, batch_size = "distilbert/distilgpt2", 1024, 1
    text = (data / "wikitext2/wiki.valid.raw").read_text(encoding="utf-8")
    count = (1 + size.rounds * size.batches) * batch_size
    ids = hf.AutoTokenizer.from_pretrained(name)(text[: 8 * count * length]).input_ids
    rows = [ids[n * length : (n + 1) * length] for n in range(count)]
    return Work(
        batch_size,
        records=[{"tokens": row} for row in rows],
        examples=[{"input_ids": row, "labels": row} for row in rows],
        module=partial(from_relit, "lit_modules.CausalLMModule", name),
        datamodule=partial(from_relit, "datamodules.CausalLMDataModule"),
        model=lambda: hf.AutoModelForCausalLM.from_pretrained(name),
    )


def chat_lora(data: Path, size: Size) -> Work:
    """A paragraph's first questions are a conversation's turns, and only answers are scored."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lora = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": "all-linear"}
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    squad = json.loads((data / "squad/dev-v1.1.rebuilt.json").read_text(encoding="utf-8"))
    records, examples = [], []
    for paragraph in [p for article in squad["data"] for p in article["paragraphs"]][::8]:
        messages, labels = [], []
        for qa in paragraph["qas"][:3]:
            opening = "" if messages else f"{paragraph['context']}\n\n"
            messages.append({"role": "user", "content": opening + qa["question"]})
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
            messages.append({"role": "assistant", "content": qa["answers"][0]["text"]})
            ids = tokenizer.apply_chat_template(messages).input_ids
            # The template puts a newline after the end-of-turn token.
            labels += [-100] * (len(prompt) - len(labels)) + ids[len(prompt) : -1] + [-100]
        if len(ids) <= 320:  # TRL takes about 4 MiB for each token of a padded batch.
            records.append({"messages": messages})
            examples.append({"input_ids": ids, "labels": labels})
    return Work(
        *sample(records, examples, 4, size, "random"),
        module=partial(from_relit, "lit_modules.CausalLMModule", name, lora=lora),
        datamodule=partial(from_relit, "datamodules.ChatDataModule"),
        model=lambda: hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        lora=lora,
    )


class Photos:
    """Decoded as they are asked for, as relit's are. Resizing stands in for a random crop."""

    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            pixels = np.array(image.convert("RGB").resize((224, 224)))
        return {"pixel_values": (torch.from_numpy(pixels).permute(2, 0, 1) / 255 - 0.45) / 0.225}


def photo_mae(data: Path, size: Size) -> Work:
    name, batch_size = "facebook/vit-mae-base", 8
    files = sorted(p for p in (data / "photos").rglob("*") if p.suffix.lower() in (".jpg", ".png"))
    paths = [files[n % len(files)] for n in range((1 + size.rounds * size.batches) * batch_size)]
    return Work(
        batch_size,
        records=[{"image": str(path)} for path in paths],
        examples=Photos(paths),
        module=partial(from_relit, "lit_modules.PixelMAEModule", name),
        datamodule=partial(from_relit, "datamodules.ImageDataModule"),
        model=lambda: hf.ViTMAEForPreTraining.from_pretrained(name),
    )


# The title of each work's row, and what prepares the work.
WORKS = {
    "qa-train": ("QA training", partial(question_answering, order="random")),
    "qa-train-sorted": ("QA training, sorted", partial(question_answering, order="sorted")),
    "seq2seq-train": ("Seq2seq training", partial(translation, order="random")),
    "seq2seq-train-sorted": ("Seq2seq training, sorted", partial(translation, order="sorted")),
    "qa-eval": ("QA evaluation", partial(question_answering, order="file")),
    "generate": ("Generating evaluation", partial(translation, order="file")),
    "photo-mae": ("Photo MAE training", photo_mae),
    "causal-lm": ("Causal LM training", causal_lm),
    "chat-lora": ("Chat with LoRA, against TRL", chat_lora),
}
