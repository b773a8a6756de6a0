"""What the command line shows: users' mistakes as one line, and no advice they cannot use."""

import difflib
import os
import re
import sys
import warnings
from argparse import ArgumentError

from relit.commands import machine_faults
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
    """The message for a fault of the user's or the machine's; None where a traceback helps."""
    if os.environ.get("RELIT_DEBUG", "0") not in ("", "0"):
        return None
    causes = [error]  # jsonargparse wraps what an import or a constructor raises.
    while causes[-1].__cause__ is not None:
        causes.append(causes[-1].__cause__)
    for cause in causes:
        if isinstance(cause, RelitError):
            return " ".join(str(cause).splitlines())
        if message := machine_faults.lost_process(cause) or machine_faults.bad_name(cause):
            return message
    if any(map(machine_faults.arose_in_users_code, causes)):
        return None
    if isinstance(error, ArgumentError):
        return _condensed(str(error))
    if type(error).__name__ == "MisconfigurationException":
        return str(error)
    return next(filter(None, map(machine_faults.lack_of_resources, causes)), None)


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
