"""Noticing a config's mistyped keys, which transformers stores without a word and never reads."""

import difflib
import inspect
import re
from pathlib import Path

from transformers import GenerationConfig, PretrainedConfig

from relit.runtime.log import log

# relit's own code, or transformers' shared code, reads these from any config.
_READ_ELSEWHERE = r"_.*|relit_.*|position_embedding|.*_token_id|tie_word_embeddings|is_decoder"


def warn_of_unread_keys(config: PretrainedConfig, only_near_misses: bool = False) -> None:
    """Published config files keep keys of old releases, so for them set `only_near_misses`."""
    kind = type(config)
    declared = {*inspect.signature(kind).parameters, *kind.attribute_map} - {"kwargs"}
    known = declared | {*dir(kind), *vars(PretrainedConfig()), *vars(GenerationConfig())}
    for key, value in vars(config).items():
        if isinstance(value, PretrainedConfig):
            warn_of_unread_keys(value, only_near_misses)
        elif not (key in known or re.fullmatch(_READ_ELSEWHERE, key) or _is_read(kind, key)):
            cutoff = 0.85 if only_near_misses else 0.6
            close = difflib.get_close_matches(key, sorted(declared), n=1, cutoff=cutoff)
            if close or not only_near_misses:
                hint = f"did you mean {close[0]}?" if close else f"see {kind.__name__}"
                log.warning(f"a {config.model_type} model ignores the config key {key}; {hint}")


def _is_read(kind: type, key: str) -> bool:
    """Many networks read options that their config does not declare, such as `head_dim`."""
    try:
        own_file = Path(inspect.getfile(kind))
    except (OSError, TypeError):  # A class from a notebook has no source to search.
        return True
    name = re.escape(key)
    if re.search(rf"self\.{name}\b", own_file.read_text(encoding="utf-8")):
        return True
    beside = (path.read_text(encoding="utf-8") for path in own_file.parent.glob("*.py"))
    return any(re.search(rf"""config\.{name}\b|["']{name}["']""", source) for source in beside)
