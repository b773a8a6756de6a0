"""Thin readers that turn documents, syntax trees and MIDI files into records with a `text`."""

import json
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from relit.runtime.errors import RelitError
from relit.tasks.midi import MidiCodec

from ..sources import limits
from ..sources.files import find_files, joined, one_line, open_file, read_lines, read_raw_lines
from . import syntax_trees

SUFFIXES = {
    "documents": (".txt", ".md", ".raw"),
    "py150": (".json", ".jsonl"),
    "python": (".py",),
    "midi": (".mid", ".midi"),
}
# What `ast.parse` and symusic raise for a bad file. Python's parser reports depth as memory.
_UNPARSABLE = (SyntaxError, ValueError, RuntimeError, MemoryError)


def read_files(
    source: Any, file_format: str, midi: MidiCodec | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (origin, record). A file that does not parse gives a record with only a `fault`."""
    for path in find_files(source, SUFFIXES[file_format]):
        if file_format == "py150":
            yield from _trees(path)
            continue
        record = _document(path) if file_format == "documents" else _parsed(path, midi)
        yield path, record | {"name": PurePosixPath(path).name}


def _document(path: str) -> dict[str, Any]:
    return {"text": joined(read_raw_lines(path), "", path, limits.RECORD).replace("\r\n", "\n")}


def _parsed(path: str, midi: MidiCodec | None) -> dict[str, Any]:
    with open_file(path) as file:
        content = file.read()
    try:
        if midi is None:
            return syntax_trees.as_record(syntax_trees.python_nodes(content))
        text, lost = midi.read(content)
    except _UNPARSABLE as error:
        return {"fault": one_line(error).replace("<unknown>, ", "")}
    return {"text": text, "lost": lost}


def _trees(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, line in enumerate(read_lines(path), 1):
        origin = f"{path}, line {number}"
        if not line.strip():
            continue
        try:
            record = syntax_trees.as_record(syntax_trees.py150_nodes(json.loads(line)))
        except RelitError as error:
            raise RelitError(f"{origin}: {error}") from None
        except (ValueError, RecursionError) as error:
            raise RelitError(f"{origin}: py150 has one JSON list a line: {error}") from None
        yield origin, record
