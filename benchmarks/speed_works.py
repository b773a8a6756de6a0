"""The work that speed.py times: each as relit does it, and as a Hugging Face script does."""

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

from relit.datamodules import (
    CausalLMDataModule,
    ChatDataModule,
    ImageDataModule,
    QADataModule,
    Seq2SeqDataModule,
)
from relit.lit_modules import CausalLMModule, PixelMAEModule, QAModule, Seq2SeqModule

PREFIX = "translate English to German: "
GENERATION = {"num_beams": 1, "max_length": 128}


@dataclass
class Work:
    """relit takes `records` and Trainer `examples`, each in the order given here."""

    batch_size: int
    records: list
    examples: list
    module: Callable
    datamodule: Callable
    model: Callable
    collator: Callable | None = None
    # For evaluation: from Trainer's predictions to a text for each record.
    decode: Callable | None = None
    generation: dict = field(default_factory=dict)
    # With these adapters, TRL's SFTTrainer is the Trainer.
    lora: dict | None = None


def sample(records, examples, batch_size, batches, order):
    """A few batches that pad as those of the whole set would in this order.

    "file" and "sorted" take whole batches at even distances; relit gets the sorted ones shuffled.
    "random" takes single examples at even distances by length. Training gets a warm-up batch first.
    """
    rng, ranked = random.Random(0), list(range(len(records)))
    warm_up = []
    if order != "file":
        rng.shuffle(ranked)
        warm_up, ranked = ranked[:batch_size], ranked[batch_size:]
        ranked.sort(key=lambda at: len(examples[at]["input_ids"]))
    run, runs = (1, batches * batch_size) if order == "random" else (batch_size, batches)
    starts = (int((n + 0.5) / runs * (len(ranked) - run)) for n in range(runs))
    chosen = [at for start in starts for at in ranked[start : start + run]]
    ours = chosen if order == "file" else rng.sample(chosen, len(chosen))
    theirs = chosen if order == "sorted" else ours
    records, examples = (
        [records[n] for n in warm_up + ours],
        [examples[n] for n in warm_up + theirs],
    )
    return batch_size, records, examples


def question_answering(data: Path, batches: int, order: str) -> Work:
    training = order != "file"
    name = "distilbert/distilbert-base-" + ("uncased" if training else "cased-distilled-squad")
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    squad = json.loads((data / "squad/dev-v1.1.rebuilt.json").read_text(encoding="utf-8"))
    records, examples, offsets = [], [], {}
    for paragraph in (p for article in squad["data"] for p in article["paragraphs"]):
        for qa in paragraph["qas"]:
            question, context = qa["question"].strip(), paragraph["context"]
            encoded = tokenizer(question, context, truncation="only_second", max_length=384)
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
            spans = zip(encoded.encodings[0].offsets, encoded.sequence_ids(), strict=True)
            offsets[qa["id"]] = [span if side == 1 else None for span, side in spans]
    batch_size, records, examples = sample(records, examples, 16, batches, order)

    def decode(logits):
        rows = zip(records, *logits, strict=True)
        return [best_span(r["context"], offsets[r["id"]], starts, ends) for r, starts, ends in rows]

    return Work(
        *(batch_size, records, examples),
        module=lambda: QAModule(name),
        datamodule=QADataModule,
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


def translation(data: Path, batches: int, order: str) -> Work:
    training = order != "file"
    name = "google-t5/t5-small"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    sources, targets = (
        (data / f"wmt14/newstest2014.{side}").read_text(encoding="utf-8").rstrip("\n").split("\n")
        for side in ("en", "de")
    )
    records = [{"source": s, "target": t} for s, t in zip(sources, targets, strict=True)]
    examples = [dict(tokenizer(PREFIX + r["source"], text_target=r["target"])) for r in records]
    batch_size, records, examples = sample(records, examples, 32, batches, order)

    def decode(ids):
        texts = tokenizer.batch_decode(np.maximum(ids, 0), skip_special_tokens=True)
        sacrebleu.corpus_bleu(texts, [[record["target"] for record in records]])
        return texts

    return Work(
        *(batch_size, records, examples),
        module=lambda: Seq2SeqModule(name, generation=GENERATION, scorers=["bleu"]),
        datamodule=lambda **options: Seq2SeqDataModule(prefix=PREFIX, **options),
        model=lambda: hf.AutoModelForSeq2SeqLM.from_pretrained(name),
        collator=hf.DataCollatorForSeq2Seq(tokenizer),
        decode=None if training else decode,
        generation={} if training else GENERATION,
    )


def causal_lm(data: Path, batches: int) -> Work:
    name, length, batch_size = "distilbert/distilgpt2", 1024, 1
    text = (data / "wikitext2/wiki.valid.raw").read_text(encoding="utf-8")
    ids = hf.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    rows = [ids[n * length : (n + 1) * length] for n in range((1 + batches) * batch_size)]
    return Work(
        batch_size,
        records=[{"tokens": row} for row in rows],
        examples=[{"input_ids": row, "labels": row} for row in rows],
        module=lambda: CausalLMModule(name),
        datamodule=CausalLMDataModule,
        model=lambda: hf.AutoModelForCausalLM.from_pretrained(name),
    )


def chat_lora(data: Path, batches: int) -> Work:
    """A paragraph's questions are the turns of a conversation, and only the answers are scored."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lora = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": "all-linear"}
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    squad = json.loads((data / "squad/dev-v1.1.rebuilt.json").read_text(encoding="utf-8"))
    records, examples = [], []
    for paragraph in [p for article in squad["data"] for p in article["paragraphs"]][::8]:
        messages, labels = [], []
        for qa in paragraph["qas"]:
            opening = "" if messages else f"{paragraph['context']}\n\n"
            messages.append({"role": "user", "content": opening + qa["question"]})
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
            messages.append({"role": "assistant", "content": qa["answers"][0]["text"]})
            ids = tokenizer.apply_chat_template(messages).input_ids
            # The template puts a newline after the end-of-turn token.
            labels += [-100] * (len(prompt) - len(labels)) + ids[len(prompt) : -1] + [-100]
        records.append({"messages": messages})
        examples.append({"input_ids": ids, "labels": labels})
    return Work(
        *sample(records, examples, 4, batches, "random"),
        module=lambda: CausalLMModule(name, lora=lora),
        datamodule=ChatDataModule,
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


def photo_mae(data: Path, batches: int) -> Work:
    name, batch_size = "facebook/vit-mae-base", 8
    files = sorted(p for p in (data / "photos").rglob("*") if p.suffix.lower() in (".jpg", ".png"))
    paths = [files[n % len(files)] for n in range((1 + batches) * batch_size)]
    return Work(
        batch_size,
        records=[{"image": str(path)} for path in paths],
        examples=Photos(paths),
        module=lambda: PixelMAEModule(name),
        datamodule=ImageDataModule,
        model=lambda: hf.ViTMAEForPreTraining.from_pretrained(name),
    )


WORKS = {
    "qa-train": partial(question_answering, order="random"),
    "qa-train-sorted": partial(question_answering, order="sorted"),
    "seq2seq-train": partial(translation, order="random"),
    "seq2seq-train-sorted": partial(translation, order="sorted"),
    "qa-eval": lambda data, batches: question_answering(data, 2 * batches, order="file"),
    "generate": partial(translation, order="file"),
    "photo-mae": photo_mae,
    "causal-lm": causal_lm,
    "chat-lora": chat_lora,
}
