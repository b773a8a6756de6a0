"""Taking credentials out of settings before they are recorded or sent to a logger."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

_HIDDEN = "***"
_URL = re.compile(r"(?<=://)[^\s\"]+")
# A secret key may hold a slash, so a colon that no port follows starts a password too.
_USER = re.compile(r"^(?:[^/?#]*|[^/:@]*:(?!\d+/).*)@")
# Signatures and tokens go by many names, so no value of a query is kept.
_QUERY_VALUE = re.compile(r"([?&#][^=&?/]*=)[^&#]*")
# Not every name that ends in "token" is a secret: tokenizers have an eos_token.
_SECRET = (
    r"(?:(?<![a-z0-9_])token|(?:api|access|auth|hf|hub|session)_?token"
    r"|(?:api|access|secret)_?key|password|secret|authorization)"
)
_SECRET_NAME = re.compile(rf"{_SECRET}$", re.IGNORECASE)
_SECRET_SETTING = re.compile(
    rf"""({_SECRET}["']?\s*[=:]\s*)("[^"]*"|'[^']*'|[^,&}}]+)""", re.IGNORECASE
)


def without_credentials(value: Any) -> Any:
    """A copy of JSON values, less URLs' users and queries, and options such as `api_key`."""
    if isinstance(value, Mapping):
        return {
            _in_urls(str(name)): _HIDDEN
            if isinstance(item, str) and _SECRET_NAME.search(str(name))
            else without_credentials(item)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return list(map(without_credentials, value))
    return _in_urls(value) if isinstance(value, str) else value


def command_without_credentials(words: Sequence[str]) -> list[str]:
    """An option's value may be the next word, or lie in a word that is JSON or YAML."""
    return [
        _HIDDEN
        if before.startswith("--") and "=" not in before and _SECRET_NAME.search(before)
        else _SECRET_SETTING.sub(rf"\1{_HIDDEN}", _in_urls(word))
        for before, word in pairwise(["", *words])
    ]


def _in_urls(text: str) -> str:
    def cleaned(url: re.Match[str]) -> str:
        rest = _QUERY_VALUE.sub(rf"\1{_HIDDEN}", _USER.sub(f"{_HIDDEN}@", url[0]))
        return _in_urls(rest)  # Another may follow, as in zip://a.csv::https://host/b.zip.

    return _URL.sub(cleaned, text)
