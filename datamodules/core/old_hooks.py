"""Keeps the subclasses working that were written on `BaseDataModule`'s underscore hooks."""

import warnings
from types import SimpleNamespace
from typing import Any

from relit.runtime.deprecation import OldAttribute, link_renamed

_RENAMED = {
    "_fields": "record_fields",
    "_label_fields": "label_fields",
    "_unique_field": "unique_field",
    "_group_field": "group_field",
    "_sort_column": "sort_column",
    "_negotiate": "configure_task",
    "_parse": "parse_record",
    "_record_schema": "record_schema",
    "_encode": "encode_records",
    "_settings": "example_settings",
    "_example_schema": "example_schema",
    "_transform": "transform_example",
    "_collate": "collate_examples",
    "_count": "count_targets",
    "_shown": "preview_batch",
}
_REPLACED = {
    "_read": "locate_source",
    "_signature": "locate_source",
    "_streamed": "locate_source",
    "_parse_options": "parse_settings",
}


class OldHooks:
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if OldHooks in cls.__bases__:
            return
        if not hasattr(cls, "record_fields") and any(hasattr(cls, old) for old in _RENAMED):
            from .old_task import OldStyleTask

            others = (base for base in cls.__bases__ if OldHooks not in base.__bases__)
            cls.__bases__ = (*others, OldStyleTask)
        link_renamed(cls, _RENAMED | {"_answer": "data_info"})
        for old in _REPLACED.keys() & vars(cls).keys():
            message = f"relit no longer calls {cls.__qualname__}.{old}; define {_REPLACED[old]}"
            warnings.warn(message, FutureWarning, stacklevel=2)

    @OldAttribute
    def _model(self: Any) -> SimpleNamespace:
        info = self.model_info
        return SimpleNamespace(**{"unanswerable": True, **info.task, **vars(info)})

    def _require_tokenizer(self: Any) -> Any:
        return self.active_tokenizer
