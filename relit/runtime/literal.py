"""Users' text, written so that it shows as it is and does nothing."""

import html
import re

# Control characters, and the marks that would turn the rest of a row from right to left.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def in_markdown(text: str) -> str:
    """A table's cell that is never Markdown or HTML, nor a command to a terminal."""
    # An underscore between two letters or digits starts no emphasis.
    special = r"[\\`*\[\]|~$\u2028\u2029]|(?<![^\W_])_|_(?![^\W_])"
    escaped = re.sub(special, lambda m: f"&#{ord(m[0])};", html.escape(text, quote=False))
    return _without_controls(re.sub(r"\r\n?|\n", "<br>", escaped))


def in_terminal(text: str) -> str:
    return _without_controls(text.replace("\n", r"\n").replace("\t", r"\t"))


def in_csv(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    is_number = re.fullmatch(r"[+-]?[\d.]+(e[+-]?\d+)?", text)
    return f"'{text}" if re.match(r"\s*[=+@-]|[\t\r]", text) and not is_number else text


def _without_controls(text: str) -> str:
    return _CONTROLS.sub(lambda m: m[0].encode("unicode_escape").decode(), text)
