"""Continuing prompts, also past the model's last position, and the files that come of it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from relit.models.generation import generate, new_token_settings
from relit.models.loading import max_positions
from relit.runtime.log import log
from relit.runtime.seeds import derive
from relit.tasks.batches import CausalLMBatch
from relit.tasks.midi import MidiCodec, midi_settings
from relit.tasks.targets import lengths_and_targets

# In bytes. A file's name can have 255, and the longest ending takes 17.
_LONGEST_STEM = 238


@dataclass
class Continuation:
    prompt: list[int]
    seed: int
    name: str | None = None
    # What follows the prompt in the record's first window.
    reference: list[int] = field(default_factory=list)
    # What the model wrote.
    ids: list[int] = field(default_factory=list)
    hit_limit: bool = False
    # In chat: the conversation that the prompt spells, and the answer that the data has for it.
    messages: list[dict[str, Any]] | None = None
    reference_answer: str | None = None

    def text(self, tokenizer: Any) -> Any:
        """What the model wrote. An answer loses the spaces that its template puts around it."""
        written = readable(tokenizer, self.ids, after=self.prompt)
        return written if self.messages is None else written.strip()

    def reference_text(self, tokenizer: Any) -> Any:
        if self.messages is not None:
            return self.reference_answer
        return readable(tokenizer, self.reference, after=self.prompt)


def batch_prompts(batch: CausalLMBatch) -> list[Continuation | None]:
    """For each row, what is to be continued of it, if anything. By default that is all of it."""
    rows, lengths = batch["input_ids"].tolist(), lengths_and_targets(batch)[0]
    index, names = batch.get("index", range(len(rows))), batch.get("names", [None] * len(rows))
    prompts: list[Continuation | None] = []
    for row, (ids, cut) in enumerate(zip(rows, batch.get("prompt_lengths", lengths), strict=True)):
        seed, prompt = derive(batch.get("seed", 0), index[row]), None
        if "questions" not in batch and cut:
            prompt = Continuation(ids[:cut], seed, names[row], ids[cut : lengths[row]])
        elif "questions" in batch and (question := batch["questions"][row]):
            prompt = Continuation(question["ids"], seed, messages=question["messages"])
            prompt.reference_answer = question["reference"]
        prompts.append(prompt)
    return prompts


def write(
    model: Any, continuations: list[Continuation], settings: Mapping[str, Any], tokenizer: Any
) -> None:
    """Fill in one batch. A sequence that fills the model's positions goes on from its last half."""
    lengths = new_token_settings(model, settings)
    positions, wanted = max_positions(model), lengths.get("max_new_tokens", 0)
    start_token = getattr(tokenizer, "bos_token_id", None)

    def context(one: Continuation) -> list[int]:
        ids = one.prompt + one.ids
        if positions is None or len(ids) < positions:
            return ids
        tail = ids[-(positions // 2) :]
        return [ids[0], *tail[1:]] if ids[0] == start_token else tail

    unfinished = continuations
    while unfinished:
        by_progress = defaultdict(list)
        for one in unfinished:
            by_progress[len(one.ids)].append(one)
        unfinished = []
        for done, group in by_progress.items():
            left = {name: max(0, length - done) for name, length in lengths.items()}
            results = generate(
                model,
                [context(one) for one in group],
                {**settings, **left},
                seeds=[derive(one.seed, done) for one in group],
                tokenizer=tokenizer,
            )
            for one, result in zip(group, results, strict=True):
                one.ids += result.ids
                one.hit_limit = result.hit_limit
                if result.hit_limit and result.ids and len(one.ids) < wanted:
                    unfinished.append(one)


def report_cuts(model: Any, continuations: list[Continuation], what: str) -> None:
    positions, total = max_positions(model) or math.inf, len(continuations)
    if long := sum(len(one.prompt) >= positions for one in continuations):
        log.warning(
            f"{what}: {long:,} of {total:,} prompts fill the model's {positions} positions, "
            "so it read only their ends"
        )
    if cut := sum(one.hit_limit for one in continuations):
        log.info(f"{what}: {cut:,} of {total:,} continuations ran to the length limit")


def readable(tokenizer: Any, ids: list[int], after: Sequence[int] = ()) -> Any:
    """The text that `ids` add to the tokens `after` which they come; with no tokenizer, the ids."""
    if tokenizer is None:
        return ids
    # Decoded alone, they could lose the space before their first word.
    before, both, alone = (
        tokenizer.decode(part, skip_special_tokens=True) for part in ([*after], [*after, *ids], ids)
    )
    return both[len(before) :] if both.startswith(before) else alone


def output_files(continuations: list[Continuation], tokenizer: Any) -> dict[str, Any]:
    """predictions.jsonl, and for music each prompt, continuation and both as MIDI."""
    settings = midi_settings(tokenizer)
    codec = None if settings is None else MidiCodec(settings)
    files: dict[str, Any] = {}
    lines = []
    for number, one in enumerate(continuations):
        prediction = one.text(tokenizer)
        if one.messages is not None:
            known = {} if one.reference_answer is None else {"reference": one.reference_answer}
            lines.append({"messages": one.messages, "prediction": prediction} | known)
            continue
        prompt = readable(tokenizer, one.prompt)
        named = {} if one.name is None else {"name": one.name}
        lines.append(named | {"prompt": prompt, "prediction": prediction})
        if codec is not None:
            stem = f"{number:04}-{PurePath(one.name).stem}" if one.name else f"{number:04}"
            stem = stem.encode()[:_LONGEST_STEM].decode(errors="ignore")
            parts = {"prompt": prompt, "continuation": prediction, "both": prompt + prediction}
            files |= {f"midi/{stem}-{part}.mid": codec.write(text) for part, text in parts.items()}
    return files | {"predictions.jsonl": lines}
