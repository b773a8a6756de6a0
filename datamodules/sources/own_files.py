"""How a task tells a stream about files that only the task can read."""

from collections.abc import Callable
from dataclasses import dataclass

from .formats import Records


@dataclass(frozen=True)
class OwnFiles:
    # Files that are read together, such as the two sides of a parallel text.
    groups: list[list[str]]
    # From one group to its records, under the task's field names. Workers must be able to load it.
    read: Callable[[list[str]], Records]
    # Then nothing is counted or cached, and any two records may be neighbours in the order.
    one_record_each: bool = False
