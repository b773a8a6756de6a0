"""The base of tasks that were written directly on `BaseDataModule`'s underscore hooks."""

from dataclasses import replace
from typing import Any

from torch.utils.data import default_collate

from ..pipeline.description import Task
from ..task import TaskDataModule


class OldStyleTask(TaskDataModule):
    """Such a subclass is given this base, which has the defaults that it was written against."""

    def collate_examples(self, examples: list[Any], split: str) -> Any:
        return (self.collator or default_collate)(examples)

    def example_settings(self) -> dict[str, Any]:
        return {}

    def _task(self) -> Task:
        task = super()._task()
        if self.record_fields or type(self).parse_record is not TaskDataModule.parse_record:
            return task
        return replace(task, parse=None, encode=None, count=None)  # It serves a foreign module.
