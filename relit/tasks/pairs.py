"""How a source and its target become tokens, the same in training and in `generate`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from relit.runtime.errors import RelitError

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
        frame = len(tokenizer(self.prefix + self.separator)["input_ids"])
        if frame >= self.max_source_length:
            raise RelitError(
                f"max_source_length is {self.max_source_length}, but the prefix and special "
                f"tokens alone take {frame}"
            )

    def sources(self, tokenizer: Any, texts: list[str]) -> list[Tokens]:
        texts = [self.prefix + text + self.separator for text in texts]
        limit, end = self.max_source_length, tokenizer.eos_token_id
        if self.encoder_decoder:
            rows = _limited(tokenizer, "text", texts, limit)
        else:
            # An end token after the prompt would tell the model that nothing follows.
            appends_end = tokenizer("a")["input_ids"][-1:] == [end]
            tail = len(_plain_ids(tokenizer, self.separator))
            rows = []
            for ids in tokenizer(texts, verbose=False)["input_ids"]:
                ids = ids[:-1] if appends_end else ids
                cut = len(ids) > limit
                rows.append(
                    Tokens(ids[: limit - tail] + ids[len(ids) - tail :] if cut else ids, cut)
                )
        return [row if row.ids else Tokens([end], False) for row in rows]

    def targets(self, tokenizer: Any, texts: list[str]) -> list[Tokens]:
        """Each has the end token, whether or not the tokenizer adds one."""
        end, specials = tokenizer.eos_token_id, self.encoder_decoder
        ended = end is None or (specials and end in tokenizer(text_target="")["input_ids"])
        tail = [] if ended else [end]
        limit = self.max_target_length - len(tail)
        rows = _limited(tokenizer, "text_target", texts, limit, add_special_tokens=specials)
        return [Tokens(ids + tail, truncated) for ids, truncated in rows]


def _plain_ids(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def _limited(
    tokenizer: Any, side: str, texts: list[str], limit: int, **options: Any
) -> list[Tokens]:
    whole = tokenizer(**{side: texts}, verbose=False, **options)["input_ids"]
    # The tokenizer does the cutting, as it knows which special tokens must stay.
    options |= {"truncation": True, "max_length": limit}
    return [
        Tokens(ids, False)
        if len(ids) <= limit
        else Tokens(tokenizer(**{side: text}, **options)["input_ids"], True)
        for text, ids in zip(texts, whole, strict=True)
    ]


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
