"""The language codes with which NLLB, mBART and M2M100 tag a source and its target.

The tokenizer holds both codes, so they are stored wherever it is.
"""

import difflib
from collections.abc import Sequence
from typing import Any

from relit.runtime.errors import RelitError
from relit.tasks.special_tokens import Frame


def tags_languages(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "set_tgt_lang_special_tokens")


def set_languages(tokenizer: Any, codes: Sequence[str] | None = None) -> list[str] | None:
    """Give the tokenizer `codes`, or check its own. Returns them, or None if it uses no codes."""
    if not tags_languages(tokenizer):
        return None
    known = _known_codes(tokenizer)
    source, target = codes or (tokenizer.src_lang, tokenizer.tgt_lang)
    if source is None or target is None:
        # transformers would tag both sides as English.
        raise RelitError(
            f"{type(tokenizer).__name__} tags each text with its language; set data.languages, or "
            "the tokenizer's src_lang and tgt_lang, to the source's and the target's code "
            f"(it knows {len(known)}, such as {', '.join(known[:3])})"
        )
    for code in (source, target):
        if code not in known and f"__{code}__" not in known:
            close = [other for other in known if other.startswith(code)]
            close = close[:3] or difflib.get_close_matches(code, known, cutoff=0.4) or known[:3]
            raise RelitError(
                f"the tokenizer has no language code {code!r}; its nearest are {', '.join(close)}. "
                "If data.languages names the keys of your records, put the codes in "
                "data.language_codes"
            )
    if getattr(tokenizer, "legacy_behaviour", False):
        raise RelitError(
            "the tokenizer's legacy_behaviour puts the language code last, where generation cannot "
            "choose it; load the tokenizer with legacy_behaviour=False"
        )
    tokenizer.src_lang, tokenizer.tgt_lang = source, target
    return [source, target]


def target_language_settings(tokenizer: Any) -> dict[str, int | None]:
    """The settings that make `generate` write in the target's language."""
    if not tags_languages(tokenizer) or tokenizer.tgt_lang is None:
        return {}
    frame = Frame.of(tokenizer, "text_target")
    if frame.head:
        return {"forced_bos_token_id": frame.head[-1]}
    # The first mBART and PLBart end a target with its code, and rotate that to the decoder's start.
    return {"decoder_start_token_id": frame.tail[-1], "forced_bos_token_id": None}


def _known_codes(tokenizer: Any) -> list[str]:
    if hasattr(tokenizer, "lang_code_to_id"):
        return list(tokenizer.lang_code_to_id)
    # NLLB keeps no list. Its codes are its added tokens, among them any for a new language.
    named = set(tokenizer.special_tokens_map.values())
    return [token for token in tokenizer.added_tokens_encoder if token not in named]
