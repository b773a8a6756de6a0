"""The list of the files that relit wrote in a folder. It replaces, moves or deletes no others."""

import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote, unquote

from relit.runtime import atomic

LEDGER_FILE = ".relit-files"


class Ledger:
    """Names are relative, so a folder can be moved. A listed folder has a ledger of its own."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / LEDGER_FILE

    def names(self) -> set[str]:
        lines = self.path.read_bytes().split() if self.path.exists() else []
        return {unquote(line, errors="surrogateescape") for line in lines}

    def name_of(self, path: Path) -> str:
        """Relative to the folder, or absolute for a file outside it."""
        # Lightning resolves the links in a checkpoint's path, and relit's own paths keep them.
        absolute = Path(os.path.normpath(path.absolute()))
        for root in (os.path.normpath(self.folder.absolute()), self.folder.resolve()):
            if absolute.is_relative_to(root):
                return absolute.relative_to(root).as_posix()
        return str(absolute)

    def files(self) -> list[Path]:
        """The listed files that exist within the folder, at any depth, with the ledgers last."""
        found = []
        for name in sorted(self.names()):
            path = self.folder / name
            if Path(name).is_absolute() or ".." in Path(name).parts:
                continue
            if path.is_dir():
                found += Ledger(path).files()
            elif os.path.lexists(path):
                found.append(path)
        return [*found, self.path] if self.path.exists() else found

    def add(self, names: Iterable[str]) -> None:
        """Call it before the files are written, so that a kill leaves none unlisted."""
        # Each name starts its line, which ends any line that a full disk cut short.
        lines = "".join(f"\n{quote(name, errors='surrogateescape')}" for name in sorted(names))
        if not self.path.exists():  # Half of a first list would disown the rest of an older run.
            return atomic.write_text(self.path, lines)
        with atomic.naming(self.path):
            with self.path.open("a", encoding="ascii") as file:
                file.write(lines)
            atomic.sync(self.path)
