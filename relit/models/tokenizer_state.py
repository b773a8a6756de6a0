"""What a tokenizer is at one moment: its files, a key for how it encodes, and its size."""

import hashlib
import inspect
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.runtime.seeds import digest

# These settings change tokens, but live in the Python object and not in its backend.
_ENCODING_SETTINGS = (
    *("special_tokens_map", "split_special_tokens", "truncation_side", "chat_template"),
    *("src_lang", "tgt_lang", "legacy_behaviour", "padding_side", "model_max_length"),
)
_TOKENS_NAMED = 5
_vocabulary_digests: dict[str, str] = {}


@contextmanager
def _without_call_settings(tokenizer: Any) -> Iterator[None]:
    """A fast tokenizer's backend remembers how its latest call truncated and padded."""
    if not tokenizer.is_fast:
        yield
        return
    backend = tokenizer.backend_tokenizer
    truncation, padding = backend.truncation, backend.padding
    backend.no_truncation()
    backend.no_padding()
    try:
        yield
    finally:
        if truncation is not None:
            backend.enable_truncation(**truncation)
        if padding is not None:
            backend.enable_padding(**padding)


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    """What `save_pretrained` writes, whatever calls the tokenizer has served."""
    with tempfile.TemporaryDirectory() as folder, _without_call_settings(tokenizer):
        # Named chat templates stay in the config, as their files would lie in a subfolder.
        are_named = isinstance(getattr(tokenizer, "chat_template", None), dict)
        tokenizer.save_pretrained(folder, **{"save_jinja_files": False} if are_named else {})
        files = sorted(path for path in Path(folder).iterdir() if path.is_file())
        return {path.name: path.read_bytes() for path in files}


def tokenizer_key(tokenizer: Any) -> str:
    """Changes whenever the tokenizer could encode a text differently."""
    content: Any
    if tokenizer.is_fast:
        with _without_call_settings(tokenizer):
            content = hashlib.sha256(tokenizer.backend_tokenizer.to_str().encode()).hexdigest()
    else:
        content = tokenizer_files(tokenizer)
    settings = {name: repr(getattr(tokenizer, name, None)) for name in _ENCODING_SETTINGS}
    return digest([content, settings, _own_code(type(tokenizer))])


def vocabulary_digest(tokenizer: Any, key: str) -> str:
    """Kept by its `tokenizer_key`, as a large vocabulary is slow to list and sort."""
    if key not in _vocabulary_digests:
        _vocabulary_digests[key] = digest(tokenizer.get_vocab())
    return _vocabulary_digests[key]


def _own_code(kind: type) -> list[str]:
    """The source of a user's subclass, or else its name."""
    described = [kind.__qualname__]
    for base in kind.__mro__:
        if not base.__module__.startswith("transformers."):
            with suppress(OSError, TypeError):
                described.append(inspect.getsource(base))
    return described


def tokens_beyond(tokenizer: Any, embeddings: int | None) -> str | None:
    """A message, if the tokenizer has tokens for which a network has no embedding."""
    if embeddings is None or len(tokenizer) <= embeddings:
        return None
    vocabulary = tokenizer.get_vocab()
    beyond = sorted((t for t in vocabulary if vocabulary[t] >= embeddings), key=vocabulary.get)
    if not beyond:
        return None
    return (
        f"the tokenizer has {len(tokenizer):,} tokens, the model only {embeddings:,}; if it is "
        f"the model's own, set model.added_tokens to {beyond[:_TOKENS_NAMED]} or call "
        "resize_token_embeddings"
    )


def add_tokens(tokenizer: Any, network: Any, tokens: Sequence[str]) -> None:
    """Add the tokens that are new, and give the network an embedding for all that lack one."""
    if isinstance(tokens, str) or not all(isinstance(t, str) and t.strip() for t in tokens):
        raise RelitError(f"added_tokens must be a list of texts, not {tokens!r:.60}")
    if tokenizer is None:
        raise RelitError("added_tokens needs a tokenizer to add them to; set model.tokenizer")
    if not hasattr(network, "resize_token_embeddings"):
        raise RelitError(f"added_tokens cannot resize a {type(network).__name__}")
    # Adding a special token again would make it an ordinary one.
    known = tokenizer.added_tokens_encoder
    tokenizer.add_tokens([token for token in tokens if token not in known])
    if len(tokenizer) > (before := network.get_input_embeddings().num_embeddings):
        network.resize_token_embeddings(len(tokenizer))
        log.info(f"the model's embeddings grow from {before:,} to {len(tokenizer):,} tokens")
