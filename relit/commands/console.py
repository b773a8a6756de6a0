"""What the command line shows: users' mistakes as one line, and no advice they cannot use."""

import difflib
import re
import sys
import warnings
from argparse import ArgumentError

from relit.runtime.advice import hide_needless_advice
from relit.runtime.deprecation import RenamedHookWarning
from relit.runtime.errors import RelitError

_UNION_NOISE = re.compile(
    "Expected a (path but|NoneType)|Does not validate against|Subtypes:|Errors:|Given value"
)
_PACKAGES = ("lit_modules", "datamodules", "callbacks")


def quieten() -> None:
    hide_needless_advice()
    if not sys.warnoptions:  # Python hides it outside __main__, where no class of a config lies.
        warnings.simplefilter("default", RenamedHookWarning)
    if not sys.stderr.isatty():
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()


def one_line(error: BaseException) -> str | None:
    """The message for a fault of the user's or the machine's; None for a bug."""
    cause: BaseException | None = error
    while cause is not None:  # jsonargparse wraps what a constructor raises.
        if isinstance(cause, RelitError):
            return " ".join(str(cause).splitlines())
        cause = cause.__cause__
    if isinstance(error, ArgumentError):
        return _condensed(str(error))
    if isinstance(error, RuntimeError) and re.search(r"Connection \w+ by peer", str(error)):
        return "another rank has stopped; its own output gives the cause"
    if isinstance(error, OSError) and error.errno is not None:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error) if type(error).__name__ == "MisconfigurationException" else None


def _condensed(message: str) -> str:
    """jsonargparse lists why a value fits no member of a union; keep the reasons that help."""
    keys = re.findall(r'Parser key "(.+?)"', message)
    reasons = []
    for line in re.sub(r'Parser key ".+?":', "", message).splitlines():
        line = line.strip(" -")
        if unknown := re.fullmatch(r"Expected a dot import path string: (.*)", line):
            line = f"there is no class {unknown[1]}{_suggestion(unknown[1])}"
        line = re.sub(r"Problem with given class_path '(?:.*\.)?(.+?)':", r"in \1:", line)
        line = re.sub(r"<class '(?:.*?\.)?(\w+)'>", r"\1", line).replace(
            "typing.Literal", "value in "
        )
        if line and not _UNION_NOISE.match(line):
            reasons.append(line)
    text = "; ".join(dict.fromkeys(reasons)).replace(":;", ":")
    return f"{'.'.join(dict.fromkeys(keys))}: {text}" if keys else text


def _suggestion(name: str) -> str:
    packages = [sys.modules.get(f"relit.{part}") for part in _PACKAGES]
    known = [public for package in packages for public in getattr(package, "__all__", ())]
    close = difflib.get_close_matches(name, known, n=1)
    return f" (did you mean {close[0]}?)" if close else " (give your own as module.Class)"
