"""Continuing prompts, also past the model's last position, and the files that come of it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from relit._midi import MidiCodec, midi_settings
from relit._seeds import derive
from relit.models.generation import Generated, generate
from relit.models.loading import max_positions


@dataclass
class Continuation:
    name: str | None
    prompt: list[int]
    # What follows the prompt in the record's first window.
    reference: list[int]
    generated: Generated


def continued(
    model: Any,
    prompts: Sequence[list[int]],
    settings: Mapping[str, Any],
    seeds: Sequence[int],
    tokenizer: Any,
) -> list[Generated]:
    """As `generate`, but a sequence that fills the model's positions goes on from its last half."""
    positions, wanted = max_positions(model), settings.get("max_new_tokens")
    start_token = getattr(tokenizer, "bos_token_id", None)
    results = [Generated([], True) for _ in prompts]

    def context(row: int) -> list[int]:
        ids = prompts[row] + results[row].ids
        if positions is None or len(ids) < positions:
            return ids
        tail = ids[-(positions // 2) :]
        return [ids[0], *tail[1:]] if ids[0] == start_token else tail

    unfinished = list(range(len(prompts)))
    while unfinished:
        by_progress = defaultdict(list)
        for row in unfinished:
            by_progress[len(results[row].ids)].append(row)
        unfinished = []
        for done, rows in by_progress.items():
            lengths = ("min_new_tokens", "max_new_tokens")
            left = {name: max(0, settings[name] - done) for name in lengths if settings.get(name)}
            more = generate(
                model,
                [context(row) for row in rows],
                {**settings, **left},
                seeds=[derive(seeds[row], done) for row in rows],
                tokenizer=tokenizer,
            )
            for row, (ids, hit_limit) in zip(rows, more, strict=True):
                results[row] = Generated(results[row].ids + ids, hit_limit)
                if hit_limit and ids and len(results[row].ids) < (wanted or 0):
                    unfinished.append(row)
    return results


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
        prompt = readable(tokenizer, one.prompt)
        prediction = readable(tokenizer, one.generated.ids, after=one.prompt)
        named = {} if one.name is None else {"name": one.name}
        lines.append(named | {"prompt": prompt, "prediction": prediction})
        if codec is not None:
            stem = f"{number:04}-{PurePath(one.name).stem}" if one.name else f"{number:04}"
            parts = {"prompt": prompt, "continuation": prediction, "both": prompt + prediction}
            files |= {f"midi/{stem}-{part}.mid": codec.write(text) for part, text in parts.items()}
    return files | {"predictions.jsonl": lines}
