"""The start and end tokens around a text: one of each, whether the text or the tokenizer has it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Frame:
    """The ids that a tokenizer puts before and after every text."""

    head: list[int]
    tail: list[int]

    @classmethod
    def of(cls, tokenizer: Any, side: str = "text") -> "Frame":
        """`side` is "text" or "text_target", which translation models frame differently."""
        bare = tokenizer(**{side: "a"}, add_special_tokens=False)["input_ids"]
        framed = tokenizer(**{side: "a"})["input_ids"]
        places = [at for at in range(len(framed)) if framed[at : at + len(bare)] == bare]
        start = places[-1] if places else 0
        return cls(framed[:start], framed[start + len(bare) :])

    def __len__(self) -> int:
        return len(self.head) + len(self.tail)

    def inside(self, ids: list[int]) -> list[int]:
        """A text's own `ids`, less the frame's tokens where a template has put them in already."""
        start, stop = 0, len(ids)
        for token in self.head:
            start += start < stop and ids[start] == token
        for token in reversed(self.tail):
            stop -= start < stop and ids[stop - 1] == token
        return ids[start:stop]

    def around(self, ids: list[int]) -> list[int]:
        return self.head + ids + self.tail

    def once(self, framed: list[int]) -> list[int]:
        """The tokenizer's output, without any second frame."""
        return self.around(self.inside(framed[len(self.head) : len(framed) - len(self.tail)]))


def delimiters(tokenizer: Any) -> tuple[str, str]:
    """How a text spells the start and the end token; "" for one that the tokenizer lacks."""
    named = tokenizer.special_tokens_map
    return named.get("bos_token", ""), named.get("eos_token", "")


def tidied(texts: list[str], tokenizer: Any, ends: bool = True) -> list[str]:
    """Drop the whitespace that templates leave before a start token and after an end token."""
    start, end = delimiters(tokenizer)
    if start:
        texts = [text.lstrip() if text.lstrip().startswith(start) else text for text in texts]
    if end and ends:
        texts = [text.rstrip() if text.rstrip().endswith(end) else text for text in texts]
    return texts


def undelimited(texts: list[str], tokenizer: Any) -> list[str]:
    """References as a model's decoded output has them: without start and end tokens."""
    start, end = delimiters(tokenizer)
    bare = (text.strip().removeprefix(start).removesuffix(end) for text in texts)
    return [
        old if new == old.strip() else new.strip() for old, new in zip(texts, bare, strict=True)
    ]
