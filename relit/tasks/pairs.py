"""How a source and its target become tokens, the same in training and in `generate`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from relit.runtime.errors import RelitError
from relit.tasks.long_texts import token_ids
from relit.tasks.special_tokens import Frame, tidied

IGNORED = -100
_DEFAULT_LIMITS = {"max_source_length": 512, "max_target_length": 256}


class Tokens(NamedTuple):
    ids: list[int]
    truncated: bool


@dataclass(frozen=True)
class PairFormat:
    """An encoder reads prefix + source. A decoder-only model reads prefix + source + separator."""

    encoder_decoder: bool
    prefix: str
    separator: str
    max_source_length: int
    max_target_length: int

    @classmethod
    def fitting(cls, encoder_decoder: bool, positions: int | None, **given: Any) -> "PairFormat":
        """Fill in what is not given, within a model's positions."""
        given = {name: value for name, value in given.items() if value is not None}
        limits = {}
        for name, other in zip(_DEFAULT_LIMITS, reversed(_DEFAULT_LIMITS), strict=True):
            room = positions or _DEFAULT_LIMITS[name]
            if positions and not encoder_decoder:
                room = max(2, positions - given.get(other, positions // 2))
            limits[name] = given.get(name, min(_DEFAULT_LIMITS[name], room))
            if limits[name] < 2:
                raise RelitError(f"{name} must be at least 2, not {limits[name]}")
        if positions and (max if encoder_decoder else sum)(limits.values()) > positions:
            stated = " and ".join(f"{name} is {limit}" for name, limit in limits.items())
            scope = "of each" if encoder_decoder else "in all"
            raise RelitError(f"{stated}, but the model reads only {positions} tokens {scope}")
        if encoder_decoder and given.get("separator"):
            raise RelitError("separator is for decoder-only models, and this one has an encoder")
        separator = "" if encoder_decoder else given.get("separator", "\n")
        return cls(encoder_decoder, given.get("prefix", ""), separator, **limits)

    def check(self, tokenizer: Any) -> None:
        if tokenizer.eos_token_id is None and not self.encoder_decoder:
            raise RelitError("the tokenizer has no eos_token, so targets could not be ended")
        if self.separator and not _plain_ids(tokenizer, self.separator):
            raise RelitError(
                f"the tokenizer drops the separator {self.separator!r}; set data.separator to "
                "text that it keeps"
            )
        frame = len(Frame.of(tokenizer).once(tokenizer(self.prefix + self.separator)["input_ids"]))
        if frame >= self.max_source_length:
            raise RelitError(
                f"max_source_length is {self.max_source_length}, but the prefix and special "
                f"tokens alone take {frame}"
            )

    def sources(self, tokenizer: Any, texts: list[str]) -> list[Tokens]:
        frame, kept = Frame.of(tokenizer), 0
        if not self.encoder_decoder:
            # An end token after the prompt would tell the model that nothing follows.
            frame = Frame(frame.head, [t for t in frame.tail if t != tokenizer.eos_token_id])
            kept = len(_plain_ids(tokenizer, self.separator))
        texts = [self.prefix + text + self.separator for text in texts]
        bare = _plain_ids(tokenizer, tidied(texts, tokenizer, ends=self.encoder_decoder))
        rows = [_framed(frame.inside(ids), frame, self.max_source_length, kept) for ids in bare]
        return [row if row.ids else Tokens([tokenizer.eos_token_id], False) for row in rows]

    def targets(self, tokenizer: Any, texts: list[str]) -> list[Tokens]:
        """Each has the end token, whether or not the tokenizer adds one."""
        frame, end = Frame.of(tokenizer, "text_target"), tokenizer.eos_token_id
        if not self.encoder_decoder:
            frame = Frame(frame.head, [end])
        elif end is not None and end not in frame.tail:
            frame = Frame(frame.head, [*frame.tail, end])
        bare = map(frame.inside, _plain_ids(tokenizer, tidied(texts, tokenizer), "text_target"))
        # In a decoder-only model, the prompt has the start token.
        added = frame if self.encoder_decoder else Frame([], frame.tail)
        return [_framed(ids, added, self.max_target_length) for ids in bare]


def _plain_ids(tokenizer: Any, text: str | list[str], side: str = "text") -> Any:
    rows = token_ids(
        tokenizer, [text] if isinstance(text, str) else text, side, add_special_tokens=False
    )
    return rows[0] if isinstance(text, str) else rows


def _framed(ids: list[int], frame: Frame, limit: int, kept: int = 0) -> Tokens:
    """Cut the end, whatever the tokenizer's `truncation_side`, but for the last `kept` tokens."""
    room = max(kept, limit - len(frame))
    if len(ids) <= room:
        return Tokens(frame.around(ids), False)
    return Tokens(frame.around(ids[: room - kept] + ids[len(ids) - kept :]), True)


def measured(batch: Mapping[str, Any], encoder_decoder: bool) -> tuple[list[int], list[int]]:
    """Each row's real tokens and target tokens, in a batch that relit did not pad itself."""
    ids, labels = batch["input_ids"], batch["labels"]
    real = batch.get("attention_mask", torch.ones_like(ids)).bool()
    scored = labels != IGNORED
    lengths, counts = real.sum(dim=1, keepdim=True), scored.sum(dim=1, keepdim=True)
    if (real[:, 1:] & ~real[:, :-1]).any():
        raise RelitError("seq2seq batches must be padded on the right")
    place = torch.arange(labels.shape[1], device=labels.device)
    if encoder_decoder:
        if not (torch.equal(scored, place < counts) and counts.all()):
            raise RelitError("labels must be the target's tokens, then -100 for padding")
    else:
        target = (place >= lengths - counts) & (place < lengths)
        if labels.shape != ids.shape or not torch.equal(labels, ids.where(target, IGNORED)):
            raise RelitError("labels must be the input_ids, with -100 for the prompt and padding")
        counts = counts.minimum(lengths - 1)  # Nothing predicts a row's first token.
    return lengths.flatten().tolist(), counts.flatten().tolist()
