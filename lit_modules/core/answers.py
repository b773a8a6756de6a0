"""Answering each question as soon as its windows are scored, so that no logits are kept."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any

from relit.runtime.atomic import as_json
from relit.runtime.errors import RelitError
from relit.spans import Answer, Window


@dataclass
class WindowOutput:
    """One window's logits, and the question that it belongs to."""

    id: str
    context: str
    references: list[str]
    window: Window


@dataclass(slots=True)
class AnsweredQuestion:
    id: str
    text: str
    null_odds: float | None
    references: list[str]
    # It is the answer, unless "no answer" has won.
    best_span: str


class AnswerCollector:
    """Takes a split's windows in input order, in which those of a question are neighbours.

    Args:
        postprocess: Chooses the answer from a context and all of its windows.
        keep_candidates: Write the n-best lists to a temporary file.
    """

    def __init__(
        self, postprocess: Callable[[str, Sequence[Window]], Answer], keep_candidates: bool
    ) -> None:
        self._postprocess = postprocess
        self._keep_candidates = keep_candidates
        self._pending: list[WindowOutput] = []
        self._answered: dict[str, AnsweredQuestion] = {}
        # Once `finish` has run, it holds a JSON object from each id to its candidates.
        self.candidates_file: IO[bytes] | None = None

    def add(self, outputs: list[WindowOutput]) -> None:
        for output in outputs:
            if self._pending and self._pending[0].id != output.id:
                self._answer()
            self._pending.append(output)

    def finish(self) -> list[AnsweredQuestion]:
        if self._pending:
            self._answer()
        if self.candidates_file is not None:
            self.candidates_file.write(b"\n}\n")
        return list(self._answered.values())

    def __getstate__(self) -> dict[str, Any]:
        # An interrupted evaluation leaves the file open, and its module must still be copyable.
        return self.__dict__ | {"candidates_file": None}

    def _answer(self) -> None:
        outputs, self._pending = self._pending, []
        first = outputs[0]
        if first.id in self._answered:
            raise RelitError(
                f"question {first.id!r} comes twice; ids must differ, and a question's windows "
                "must follow each other"
            )
        answer = self._postprocess(first.context, [output.window for output in outputs])
        span = answer.text or next((one.text for one in answer.candidates if one.text), "")
        self._answered[first.id] = AnsweredQuestion(
            first.id, answer.text, answer.null_odds, first.references, span
        )
        if self._keep_candidates:
            self._write({first.id: [vars(candidate) for candidate in answer.candidates]})

    def _write(self, entry: dict[str, Any]) -> None:
        opening = b"," if self.candidates_file else b"{"
        self.candidates_file = self.candidates_file or tempfile.TemporaryFile()  # noqa: SIM115
        member = as_json(entry)[1:-1]
        self.candidates_file.write(opening + f"\n  {member}".encode())
