"""Which way each of relit's own metrics improves."""

import re
from typing import Literal

_LOWER = re.compile(r"(.*_)?(loss|perplexity|unrecognised|hit_limit_percent)(_aggr)?")
_HIGHER = re.compile(
    r"(.*_)?(accuracy|f1|exact_match|precision|recall|matthews|pearson|spearman|mrr(_.*)?"
    r"|bleu|chrf|rouge[12L]|rougeLsum)"
)


def best_mode(name: str) -> Literal["min", "max"] | None:
    """The `mode` with which to monitor a logged name such as `eval_f1`; None if it is unknown."""
    return "min" if _LOWER.fullmatch(name) else "max" if _HIGHER.fullmatch(name) else None
