"""What the command line shows: users' mistakes as one line, and no advice they cannot use."""

import os
import re
import sys
import warnings
from argparse import ArgumentError

from relit.commands import machine_faults
from relit.commands.suggestions import classes_for, did_you_mean
from relit.runtime.advice import hide_boilerplate, hide_needless_advice
from relit.runtime.deprecation import RenamedHookWarning
from relit.runtime.errors import RelitError

_UNION_NOISE = re.compile(
    "Expected a (path but|NoneType)|Does not validate against|Subtypes:|Errors:|Given value"
)
_NO_CLASS = re.compile(
    r"(?:(?P<help>[\w.]+)\.help: )?(?:Expected a dot import path string: (?P<short>.*)"
    r"|module '(?P<module>[\w.]+)' has no attribute '(?P<name>\w+)')"
)


def quieten() -> None:
    hide_needless_advice()
    hide_boilerplate()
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
        if unknown := _NO_CLASS.fullmatch(line):
            line = _no_class(unknown, unknown["help"] or ".".join(keys))
        line = re.sub(r"Problem with given class_path '(?:.*\.)?(.+?)':", r"in \1:", line)
        line = re.sub(r"<class '(?:.*?\.)?(\w+)'>", r"\1", line).replace(
            "typing.Literal", "value in "
        )
        if line and not _UNION_NOISE.match(line):
            reasons.append(line)
        if "(did you mean " in line:
            break  # The union's other members are not what was meant.
    text = "; ".join(dict.fromkeys(reasons)).replace(":;", ":")
    return f"{'.'.join(dict.fromkeys(keys))}: {text}" if keys else text


def _no_class(found: re.Match[str], option: str) -> str:
    if name := found["short"]:
        hint = did_you_mean(name, classes_for(option), " (give your own as module.Class)")
        return f"there is no class {name}{hint}"
    known = [one for one in dir(sys.modules.get(found["module"])) if one[0].isupper()]
    return f"{found['module']} has no class {found['name']}{did_you_mean(found['name'], known)}"
