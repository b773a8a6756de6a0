"""Which labels a fine-tuning run has: the user's, the training data's, or the model's own."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, Protocol
from unicodedata import normalize

import pyarrow as pa

from relit.run import checkpoints, versions
from relit.run.directory import RunDirectory
from relit.runtime.errors import RelitError
from relit.tasks.labels import LabelSet, as_label, as_number, in_order

from ..pipeline.checking import required
from ..sources.class_labels import NamedClass

LABEL_COLUMNS = {
    "label": pa.string(),
    "label_is_number": pa.bool_(),
    "label_name": pa.string(),
    "record_id": pa.string(),
}


class Labelled(Protocol):
    """The DataModule of a classifier."""

    classes: list[Any] | None
    regression: bool | None
    streaming: bool
    train: Any
    trainer: Any

    def _class_names(self, field: str) -> list[str]: ...


def label_columns(record: Mapping[str, Any], labelled: bool) -> dict[str, Any]:
    """A record's `LABEL_COLUMNS`. Its id is kept as JSON, so that a number stays one."""
    key = record.get("id")
    key = int(key) if isinstance(key, Integral) else key
    row = dict.fromkeys(LABEL_COLUMNS)
    row["record_id"] = None if key in (None, "") else json.dumps(key, default=str)
    if not labelled:
        return row
    label = required(record, "label")
    is_number = isinstance(label, Real) and not isinstance(label, bool)
    name = label.name.strip() if isinstance(label, NamedClass) else None
    return row | {"label": as_label(label), "label_is_number": is_number, "label_name": name}


def class_of(
    record: Mapping[str, Any], labels: LabelSet, renamed: Callable[[str], str] = str
) -> str | None:
    """A parsed record's label: a `ClassLabel`'s name, unless the classes go by their numbers."""
    name = record["label_name"]
    if name is not None and not labels.numeric and renamed(name) in (labels.classes or ()):
        return renamed(name)
    return record["label"] and renamed(record["label"])


def labels_of(
    data: Labelled,
    own: LabelSet | None,
    records: Callable[[str], Any],
    words: Mapping[Any, Any] | None = None,
    renamed: Callable[[str], str] = str,
) -> LabelSet:
    """The run's labels. The training records are read only to fit, or for a model with none."""
    fitting = data.trainer is None or data.trainer.state.fn == "fit"
    training = None
    if data.train is not None and (fitting or own is None) and not data.regression:
        names = [renamed(name.strip()) for name in data._class_names("label")]
        if names and not _go_by_number(
            names, data.classes, words, own.classes if own else None, _classes_so_far(data)
        ):
            keeps_own = own is not None and set(names) <= set(own.classes or ())
            classes = data.classes or (own.classes if own and keeps_own else names)
            return choose_labels(
                own, {"label": names, "label_is_number": [False]}, classes, None, words
            )
    if data.streaming and data.classes is not None:  # They stand in for the training labels.
        numbers = [type(name) in (int, float) for name in data.classes]
        training = {"label": list(map(as_label, data.classes)), "label_is_number": numbers}
    elif data.streaming and not (own or data.regression):
        raise RelitError("a stream's labels are not read first; set `classes` or `regression`")
    elif not data.streaming and data.train is not None and (fitting or own is None):
        training = records("train")
    return choose_labels(own, training, data.classes, data.regression, words)


def _go_by_number(names: list[str], *given: Iterable[Any] | None) -> bool:
    """Whether a config, model or run calls a `ClassLabel`'s classes by their numbers."""
    numbers = set(map(str, range(-1, len(names))))
    spellings = (set(map(as_label, classes or ())) for classes in given)
    return any(some <= numbers and not some <= set(names) for some in spellings)


def _classes_so_far(data: Labelled) -> list[str] | None:
    """Those of the run that is about to resume, which a module made in Python cannot know yet."""
    if data.trainer is None or "://" in str(data.trainer.default_root_dir):
        return None
    saved = checkpoints.resume_checkpoints(RunDirectory(data.trainer.default_root_dir).checkpoints)
    for path in saved:
        with suppress(RelitError):  # A damaged checkpoint is passed over, as the resume will do.
            decided = checkpoints.read_outline(path).get(versions.DATA_KEY, {})
            return (decided.get("label_set") or {}).get("classes")
    return None


def choose_labels(
    own: LabelSet | None,
    training: Any,
    classes: Sequence[Any] | None,
    regression: bool | None,
    words: Mapping[Any, Any] | None,
) -> LabelSet:
    """`own` is a fine-tuned model's; `training` is the table of records, if they are to be read."""
    if classes is not None and regression:
        raise RelitError("give either classes or regression, not both")
    seen = None if training is None else in_order(training["label"][:])
    numeric = all(training["label_is_number"][:]) if seen else bool(own and own.numeric)
    names: list[str] | None
    if classes is not None:
        names = [as_label(name) for name in classes]
        if len(set(names)) < len(names):
            raise RelitError(f"classes lists a class twice: {names}")
    elif regression or (regression is None and _are_scores(seen, own)):
        names = None
    elif own is not None and own.classes is not None and set(seen or ()) <= set(own.classes):
        names = own.classes
    elif seen is None:
        raise RelitError("the model has no classes yet; give `train` data, or list `classes`")
    else:
        if regression is None:
            _refuse_spoilt_scores(seen)
        _refuse_lookalikes(seen)
        names = seen
    if words is None:
        return LabelSet(names, own.words if own and own.classes == names else {}, numeric)
    spelt = {as_label(label): as_label(word) for label, word in words.items()}
    labels = LabelSet(names, spelt, numeric)
    if strays := [label for label in spelt if label not in (names or ())]:
        raise RelitError(f"label_words names {', '.join(strays)}, which is not among the classes")
    if len(set(map(labels.word, names or ()))) < len(names or ()):
        raise RelitError(f"label_words gives two classes the same word: {spelt}")
    return labels


def _refuse_spoilt_scores(seen: list[str]) -> None:
    """One cell of n/a, or a decimal comma, would otherwise make each score a class."""
    numbers = [as_number(label.replace(",", ".")) for label in seen]
    fractions = sum(number is not None and not number.is_integer() for number in numbers)
    if fractions and fractions >= numbers.count(None):
        stray = next(label for label in seen if as_number(label) is None)
        raise RelitError(
            f"the labels look like scores, but {stray!r:.60} is not a number; write scores with a "
            "decimal point, or set regression: false if they are classes"
        )


def _refuse_lookalikes(seen: list[str]) -> None:
    first: dict[str, str] = {}
    for label in seen:
        folded = normalize("NFKC", label).casefold()
        folded = folded.removesuffix(".") or folded
        # Only 1.0 is taken for 1: codes such as 007 and 7, or 1.1 and 1.10, differ.
        other = first.setdefault(re.sub(r"^(-?\d+)\.0+$", r"\1", folded), label)
        if other != label:
            raise RelitError(
                f"the labels {other!a:.60} and {label!a:.60} look like one class; spell them "
                "alike, or list all classes in `classes`"
            )


def _are_scores(seen: list[str] | None, own: LabelSet | None) -> bool:
    had_scores = own is not None and own.classes is None
    if seen is None:
        return had_scores
    numbers = [as_number(label) for label in seen]
    fractions = any(number is not None and not number.is_integer() for number in numbers)
    return None not in numbers and (had_scores or fractions)
