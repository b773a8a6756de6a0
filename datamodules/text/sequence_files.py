"""Thin readers that turn documents, syntax trees and MIDI files into records with a `text`."""

import json
from pathlib import PurePosixPath
from typing import Any

from relit.runtime.errors import RelitError, printable
from relit.tasks.midi import MidiCodec

from ..sources import limits
from ..sources.faults import BadRecord
from ..sources.files import find_files, one_line, open_file
from ..sources.formats import Records, filled_lines
from ..sources.lines import decoded, encoding_fault, read_whole
from . import syntax_trees

SUFFIXES = {
    "documents": (".txt", ".md", ".raw"),
    "py150": (".json", ".jsonl"),
    "python": (".py",),
    "midi": (".mid", ".midi"),
}
# What `ast.parse` and symusic raise for a bad file. Python's parser reports depth as memory.
_UNPARSABLE = (SyntaxError, ValueError, RuntimeError, MemoryError)


def read_files(source: Any, file_format: str, midi: MidiCodec | None) -> Records:
    """Yield (origin, record). A file that does not parse gives a record with only a `fault`."""
    for path in find_files(source, SUFFIXES[file_format]):
        if file_format == "py150":
            yield from _trees(path)
            continue
        try:
            record = _document(path) if file_format == "documents" else _parsed(path, midi)
        except BadRecord as bad:
            yield path, bad
        else:
            yield path, record | {"name": printable(PurePosixPath(path).name)}


def _document(path: str) -> dict[str, Any]:
    return {"text": decoded(path, read_whole(path, limits.RECORD)).replace("\r\n", "\n")}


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


def _trees(path: str) -> Records:
    for number, line in filled_lines(path):
        origin = f"{path}, line {number}"
        record: dict[str, Any] | BadRecord
        try:
            if cause := encoding_fault(line):
                raise RelitError(cause)
            record = syntax_trees.as_record(syntax_trees.py150_nodes(json.loads(line)))
        except RelitError as error:
            record = BadRecord(origin, str(error))
        except (ValueError, RecursionError) as error:
            record = BadRecord(origin, f"py150 has one JSON list a line: {error}")
        yield origin, record
