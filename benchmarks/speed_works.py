"""The work that speed.py times: each as relit does it, and as a Hugging Face script does."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import sacrebleu
import torch
import transformers as hf
from PIL import Image

from relit.datamodules import (
    CausalLMDataModule,
    ImageDataModule,
    QADataModule,
    Seq2SeqDataModule,
)
from relit.lit_modules import CausalLMModule, PixelMAEModule, QAModule, Seq2SeqModule

PREFIX = "translate English to German: "
GENERATION = {"num_beams": 1, "max_length": 128}


@dataclass
class Work:
    """`records` are relit's input, and `examples` the same ones as Trainer takes them."""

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
    # The examples are in order of length.
    is_sorted: bool = False


def sample(records, examples, batch_size, batches, by_length):
    """Whole batches at even distances, from the set in its own order or sorted by length.

    Sorted, they pad as little as they would if the whole set were trained on in that order.
    """
    order = list(range(len(records)))
    if by_length:
        random.Random(0).shuffle(order)
        order.sort(key=lambda at: len(examples[at]["input_ids"]))
    starts = (int((n + 0.5) / batches * (len(order) - batch_size)) for n in range(batches))
    chosen = [at for start in starts for at in order[start : start + batch_size]]
    return batch_size, [records[at] for at in chosen], [examples[at] for at in chosen]


def question_answering(data: Path, batches: int, training: bool) -> Work:
    name = "distilbert/distilbert-base-" + ("uncased" if training else "cased-distilled-squad")
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    squad = json.loads((data / "squad/dev-v1.1.rebuilt.json").read_text(encoding="utf-8"))
    records, examples, offsets = [], [], {}
    for paragraph in (p for article in squad["data"] for p in article["paragraphs"]):
        for qa in paragraph["qas"]:
            encoded = tokenizer(qa["question"].strip(), paragraph["context"], verbose=False)
            if len(encoded.input_ids) > 384:  # So that a question is one window on both sides.
                continue
            text, start = qa["answers"][0]["text"], qa["answers"][0]["answer_start"]
            record = {"context": paragraph["context"], "question": qa["question"], "id": qa["id"]}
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
    batch_size, records, examples = sample(records, examples, 16, batches, training)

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
        is_sorted=training,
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


def translation(data: Path, batches: int, training: bool) -> Work:
    name = "google-t5/t5-small"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    sources, targets = (
        (data / f"wmt14/newstest2014.{side}").read_text(encoding="utf-8").rstrip("\n").split("\n")
        for side in ("en", "de")
    )
    records = [{"source": s, "target": t} for s, t in zip(sources, targets, strict=True)]
    examples = [dict(tokenizer(PREFIX + r["source"], text_target=r["target"])) for r in records]
    batch_size, records, examples = sample(records, examples, 32, batches, training)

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
        is_sorted=training,
    )


def causal_lm(data: Path, batches: int) -> Work:
    name, length, batch_size = "distilbert/distilgpt2", 1024, 2
    text = (data / "wikitext2/wiki.valid.raw").read_text(encoding="utf-8")
    ids = hf.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    rows = [ids[n * length : (n + 1) * length] for n in range(batches * batch_size)]
    return Work(
        batch_size,
        records=[{"tokens": row} for row in rows],
        examples=[{"input_ids": row, "labels": row} for row in rows],
        module=lambda: CausalLMModule(name),
        datamodule=CausalLMDataModule,
        model=lambda: hf.AutoModelForCausalLM.from_pretrained(name),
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
    paths = [files[n % len(files)] for n in range(batches * batch_size)]
    return Work(
        batch_size,
        records=[{"image": str(path)} for path in paths],
        examples=Photos(paths),
        module=lambda: PixelMAEModule(name),
        datamodule=ImageDataModule,
        model=lambda: hf.ViTMAEForPreTraining.from_pretrained(name),
    )


WORKS = {
    "qa-train": lambda data, batches: question_answering(data, batches, training=True),
    "seq2seq-train": lambda data, batches: translation(data, batches, training=True),
    "qa-eval": lambda data, batches: question_answering(data, 2 * batches, training=False),
    "generate": lambda data, batches: translation(data, batches, training=False),
    "photo-mae": photo_mae,
    "causal-lm": causal_lm,
}
