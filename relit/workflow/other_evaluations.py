"""Where `relit validate` and `relit test` write, so that a finished run keeps its own results."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from lightning import LightningModule

from relit.run.directory import RunDirectory
from relit.run.weights import exported_checkpoint
from relit.runtime import atomic
from relit.runtime.seeds import digest

from .description import SPLITS, changed_settings, file_signatures, settings

# The trained weights bring their own, and the rest only matter in training.
_UNUSED_MODEL_OPTIONS = ("pretrained", "tokenizer", "lr", "weight_decay", "optimizer")


def results_folder(
    run: RunDirectory,
    prefix: str,
    weights: Path | None,
    model: LightningModule,
    data: Any,
    limit: Any,
) -> Path:
    """The run's root, unless that holds the scores of other data, weights or options.

    Args:
        run: The run that the config names.
        prefix: "eval" or "test".
        weights: The checkpoint or export that is scored.
        model: The module that is scored.
        data: Its DataModule, if it has one.
        limit: The trainer's limit on this split's batches.
    """
    if not (run.finished and run.finished_with.exists() and run.results(prefix).exists()):
        return run.root
    before, now = atomic.read_json(run.finished_with), settings(model, data)
    split = "val" if prefix == "eval" else prefix
    old_data = before["settings"]["data"]
    if old_data.get(split, "") is None and not old_data.get(f"{split}_fraction"):
        return run.root  # An earlier command wrote that file: the run never had this split.

    is_carved = bool(now["data"].get(f"{split}_fraction"))
    source_option = "train" if is_carved else split
    now["data"] = {k: v for k, v in now["data"].items() if k == source_option or k not in SPLITS}
    now["model"] = {k: v for k, v in now["model"].items() if k not in _UNUSED_MODEL_OPTIONS}
    changes = changed_settings(before["settings"], now)
    for key, signature in file_signatures(data, split).items():
        if signature != before.get("file_signatures", {}).get(key, signature):
            changes.append(f"the files are {signature}")
    # The float 1.0 is the whole split, and the integer 1 is one batch.
    if repr(limit) != repr(before.get("evaluation_limits", {}).get(split, 1.0)):
        changes.append(f"the limit is {limit!r}")
    source = now["data"].get(source_option)
    words = [prefix, split if is_carved or source is None else _stem(source)]
    own_weights = [path.resolve() for path in (run.model, exported_checkpoint(run)) if path]
    if weights is not None and weights.resolve() not in own_weights:
        changes.append(f"the weights are {weights.resolve()}")
        words.append(_stem(weights))
    # The hash keeps apart the likes of de/dev.json and fr/dev.json, or two numbers of beams.
    return run.root / "-".join([*words, digest(changes)[:6]]) if changes else run.root


def _stem(source: Any) -> str:
    while isinstance(source, Mapping | list) and source:
        source = next(iter(source.values() if isinstance(source, Mapping) else source))
    name = PurePath(str(source)).name.lstrip(".").partition(".")[0]
    return re.sub(r"[^\w=-]+", "_", name)[:40]
