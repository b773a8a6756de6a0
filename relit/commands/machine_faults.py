"""Faults of the machine, such as a full disk, as one line with a remedy."""

import errno
import os
import re
import sysconfig
import traceback
from pathlib import Path

from relit.runtime.errors import NO_ROOM, printable

_DENIED = (errno.EROFS, errno.EACCES, errno.EPERM)
_OUT_OF_MEMORY = re.compile(r"can't allocate memory|not enough memory|out of memory")
_FOLDER_OPTIONS = {
    "huggingface": "HF_HOME",
    "shard": "data.shard_cache_dir",
    "cache": "data.cache_dir or RELIT_CACHE",
}


def lost_process(error: BaseException) -> str | None:
    """These surface wherever the program happens to be, so the place says nothing."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    if re.search(r"Connection \w+ by peer", text):
        return "another rank has stopped; its own output gives the cause"
    if re.match(r"DataLoader worker \(pid.* (is killed by signal|exited unexpectedly)", text):
        return (
            "a data loader worker was killed, most often for lack of memory or of room in "
            "/dev/shm; lower data.num_workers or ask for more memory, and run the same command"
        )
    return None


def bad_name(error: BaseException) -> str | None:
    """Python gives each byte of a file name that is not UTF-8 as a lone surrogate."""
    text = error.object if isinstance(error, UnicodeEncodeError) else ""
    if name := re.search(r"[^\s\"']*[\udc80-\udcff][^\s\"']*", text):
        return f"the name {printable(name[0])} is not UTF-8; rename it"
    return None


def lack_of_resources(error: BaseException) -> str | None:
    is_allocation = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    number, path = getattr(error, "errno", None), getattr(error, "filename", None)
    if isinstance(error, MemoryError) or is_allocation or number == errno.ENOMEM:
        asked = re.search(r"(?i)tried to allocate ([\d.]+ \w+)", str(error))
        return (
            f"out of memory{f' (asking for {asked[1]})' if asked else ''}; halve data.batch_size "
            "and double trainer.accumulate_grad_batches, lower data.eval_batch_size, "
            "or ask for more memory"
        )
    if not isinstance(error, OSError):
        return None
    if number is None:  # A worker's error arrives as its traceback's text.
        relayed = re.search(r"\[Errno (\d+)\] [^:\n]+: '(.*)'\s*$", str(error))
        if relayed is None or int(relayed[1]) not in NO_ROOM:
            return None
        number, path = int(relayed[1]), relayed[2]
    cause = error.strerror or os.strerror(number)
    cause += "" if path is None else f": {path}"
    known = (option for word, option in _FOLDER_OPTIONS.items() if word in str(path))
    option = next(known, "trainer.default_root_dir")
    if number in NO_ROOM:
        return f"{cause}; make room and run the same command, or point {option} at another disk"
    if number in _DENIED:
        return f"{cause}; check its permissions, or point {option} at a folder that can be written"
    return cause


def arose_in_users_code(error: BaseException) -> bool:
    """Whether, libraries aside, the last code that ran was not relit's."""
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if str(frame.f_globals.get("__package__")).partition(".")[0] == "relit":
            return False
        path = Path(frame.f_code.co_filename)
        is_library = "site-packages" in path.parts or any(map(path.is_relative_to, libraries))
        if path.is_file() and not is_library:
            return True
    return False
