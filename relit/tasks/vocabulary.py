"""A list of words as a transformers tokenizer, so that it is stored and loaded like any other."""

from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from relit.tasks.long_texts import token_ids
from relit.tasks.special_tokens import Frame, tidied

# An entry of tokenizer_config.json. It marks a built vocabulary, and says what the words mean.
_ORIGIN_KEY = "relit_vocabulary"


def word_tokenizer(words: Iterable[str], origin: dict[str, Any], delimited: bool = False) -> Any:
    """Splits text at spaces. With `delimited` it has start and end tokens, and adds the first."""
    special = {"pad_token": "<pad>", "unk_token": "<unk>"}
    if delimited:
        special |= {"bos_token": "<s>", "eos_token": "</s>"}
    ids = {word: number for number, word in enumerate([*special.values(), *words])}
    backend = Tokenizer(models.WordLevel(ids, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if delimited:
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", ids["<s>"])]
        )
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special, **{_ORIGIN_KEY: origin})


def origin_of(tokenizer: Any) -> dict[str, Any] | None:
    """What `word_tokenizer` was told, or None for any other tokenizer."""
    return getattr(tokenizer, "init_kwargs", {}).get(_ORIGIN_KEY)


def prompt_ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Texts to be continued: with the tokens that a tokenizer puts before one, but not after."""
    frame = Frame(Frame.of(tokenizer).head, [])
    start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    texts = tidied(texts, tokenizer, ends=False)
    rows = token_ids(tokenizer, texts, add_special_tokens=False)
    return [frame.around(frame.inside(ids)) or start for ids in rows]
