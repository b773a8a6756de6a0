"""Warnings about the lengths that generation is held to, which say whose setting each one is."""

from collections.abc import Mapping, Sequence
from typing import Any

from relit.models.generation import LENGTHS, merged_settings
from relit.runtime.log import log


def warn_of_minimum(
    model: Any, settings: Mapping[str, Any], max_source_length: int, max_target_length: int
) -> None:
    """A summariser's own minimum length can exceed every target, and then pads with noise."""
    if not hasattr(model, "generate"):
        return
    lengths, target = _lengths(model, settings), _target_limit(max_target_length)
    least, setting = lengths.get("min", (0, ""))
    if not model.config.is_encoder_decoder and "min_length" in setting:
        least -= max_source_length  # It counts the prompt too.
    most, limit = min(target, lengths.get("max", target))
    if least >= most:
        log.warning(
            f"{setting} keeps every output from ending within {limit}; "
            "to let outputs end, set generation: {min_length: 0}"
        )


def warn_of_limit(
    model: Any, settings: Mapping[str, Any], max_target_length: int, hit_limit: Sequence[bool]
) -> None:
    """Count the outputs that did not end by themselves."""
    if count := sum(hit_limit):
        lengths = _lengths(model, settings)
        limit = lengths.get("max", _target_limit(max_target_length))[1]
        minimum = f", and none may end before {lengths['min'][1]}" if "min" in lengths else ""
        log.warning(
            f"{count:,} of {len(hit_limit):,} outputs were stopped at the length limit, which is "
            f"{limit}{minimum}; `generation` can change that"
        )


def _lengths(model: Any, settings: Mapping[str, Any]) -> dict[str, tuple[int, str]]:
    """Under "min" and "max", any length in force, and a phrase that says whose setting it is."""
    merged = merged_settings(model, settings, {}, None)
    return {
        name[:3]: (value, f"{'generation' if name in settings else 'the model'}'s {name} {value}")
        for pair in LENGTHS
        for name in pair
        if (value := merged.get(name))
    }


def _target_limit(length: int) -> tuple[int, str]:
    return length, f"max_target_length {length}"
