"""A batch as a person reads it: a table of decoded text, or a picture."""

import html
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image

from relit.patches import unpatchify
from relit.tasks.batches import CausalLMBatch, PixelBatch, QABatch, Seq2SeqBatch
from relit.tasks.pairs import IGNORED
from relit.tasks.sheets import HIDDEN_GREY, sheet
from relit.tasks.targets import lengths_and_targets


class Preview(list[dict[str, str]]):
    """One dict per example. It prints as lines, and a notebook shows it as a table."""

    def __repr__(self) -> str:
        return "\n\n".join("\n".join(f"{k}: {v}" for k, v in row.items()) for row in self)

    def _repr_html_(self) -> str:
        def line(tag: str, texts: Iterable[str]) -> str:
            # The class keeps Jupyter from reading $ as mathematics.
            start = f'<{tag} class="mathjax_ignore" style="text-align:left;white-space:pre-wrap">'
            return f"<tr>{''.join(f'{start}{html.escape(text)}</{tag}>' for text in texts)}</tr>"

        head = "".join(line("th", row) for row in self[:1])
        return f"<table>{head}{''.join(line('td', row.values()) for row in self)}</table>"


def questions(batch: QABatch, tokenizer: Any) -> Preview:
    rows = Preview()
    for at, length in enumerate(batch["lengths"]):
        ids = batch["input_ids"][at, :length]
        rows.append({"window": tokenizer.decode(ids)})
        if "start_positions" in batch and batch["start_positions"][at] != IGNORED:
            span = slice(batch["start_positions"][at], batch["end_positions"][at] + 1)
            rows[-1]["target"] = tokenizer.decode(ids[span]).strip()
    return rows


def pairs(batch: Seq2SeqBatch, tokenizer: Any, encoder_decoder: bool) -> Preview:
    if "labels" not in batch:
        return Preview({"source": tokenizer.decode(ids)} for ids in batch["prompts"])
    rows = Preview()
    for ids, labels, length in zip(
        batch["input_ids"], batch["labels"], batch["lengths"], strict=True
    ):
        target = labels[labels != IGNORED]
        source = ids[: length if encoder_decoder else length - len(target)]
        rows.append({"source": tokenizer.decode(source), "target": tokenizer.decode(target)})
    return rows


def sequences(batch: CausalLMBatch, tokenizer: Any) -> Preview:
    """A window's `context` is the overlap that an earlier window has scored."""
    if "is_target" in batch:
        return marked(batch, tokenizer)
    decode = str if tokenizer is None else tokenizer.decode
    rows = Preview()
    for ids, length, start in zip(
        batch["input_ids"].tolist(), batch["lengths"], batch["extended"], strict=True
    ):
        rows.append({"context": decode(ids[:start]), "text": decode(ids[start:length])})
    if not any(batch["extended"]):
        return Preview({"text": row["text"]} for row in rows)
    return rows


def marked(batch: CausalLMBatch, tokenizer: Any) -> Preview:
    """Each row's text, with every run of targets between ⟦ and ⟧."""
    decode = str if tokenizer is None else tokenizer.decode
    lengths, is_target = lengths_and_targets(batch)
    rows = Preview()
    for ids, length, scored in zip(batch["input_ids"].tolist(), lengths, is_target, strict=True):
        edges = [0, *np.flatnonzero(np.diff(scored[:length])) + 1, length]
        text = ""
        for start, stop in pairwise(edges):
            # A run decoded alone could lose the space before its first word.
            before, both = decode(ids[:start]), decode(ids[:stop])
            run = both[len(before) :] if both.startswith(before) else decode(ids[start:stop])
            text += f"⟦{run}⟧" if scored[start] else run
        rows.append({"text": text})
    return rows


def patches(batch: PixelBatch, config: Any) -> Image.Image:
    """Each input and, if any patch is hidden, what the encoder is left with."""
    inputs = batch["inputs"]
    versions = {"image_input": inputs.patches}
    if inputs.mask.any():
        hidden = torch.from_numpy(inputs.mask)[:, None]
        versions["masked"] = inputs.patches.masked_fill(hidden, HIDDEN_GREY)
    examples: list[dict[str, Any]] = [{} for _ in range(inputs.num_examples)]
    for name, values in versions.items():
        for example, own in zip(examples, inputs.split(values), strict=True):
            image = unpatchify(own, config.grid, config.patch_size)
            example[name] = image.expand(-1, -1, 3).contiguous().numpy()
    labels = batch.get("true_labels")
    return sheet(examples, f"labels: {', '.join(labels)}" if labels else "")
