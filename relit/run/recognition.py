"""Telling relit's files by their content, in a run that has no ledger.

relit 0.1.0 kept none, and `cp RUN/*` leaves it behind.
"""

import json
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from relit.run.history import read_rows
from relit.tasks.named_sets import prefix_of, set_names

_STAMP = "relit_format"
# zipfile raises any of these, depending on the field of the archive that a flipped bit is in.
ARCHIVE_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)
# What relit's own tasks write into a split's folder.
PREDICTIONS = (
    *("predictions.json", "predictions.jsonl", "nbest_predictions.json", "null_odds.json"),
    "samples.md",
)
_MIDI = tuple(f"midi/[0-9]*-{part}.mid" for part in ("prompt", "continuation", "both"))
_PICTURES = ("image_input", "image_pred", "reconstruction")
_EXPORT = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "adapter_config.json"),
    *("model*.safetensors*", "adapter_model.safetensors", "tokenizer.json", "*.model", "*.spm"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("vocab.json", "vocab.txt", "chat_template.jinja"),
)


def run_files(root: Path) -> list[Path]:
    """An export counts as one entry, its folder."""
    stamped = [root / name for name in ("progress.json", "run.json")]
    found = [path for path in stamped if _STAMP in _json_object(path)]
    found += [path for path in root.glob("checkpoints/resume-*.ckpt") if holds(path, _STAMP)]
    has_trained = bool(found)
    scored = [name for name in ("train", "eval", "test", "all") if _has_results(root, name)]
    has_exported = has_trained and ("train" in scored or root / "run.json" in found)
    found += [root / f"{name}_results.json" for name in scored]
    if has_trained:
        found += filter(is_saved_config, _matches(root, ["config.yaml", "config.resolved.yaml"]))
        if _starts_with(root / "metrics.csv", b"step,epoch"):
            found.append(root / "metrics.csv")
        if _starts_with(root / "attempts.jsonl", b'{"started": '):
            found.append(root / "attempts.jsonl")
        found += [path for path in root.glob("checkpoints/*.ckpt") if holds(path, _STAMP)]
        found += _matches(root, ["wandb_id.txt", "images/train_image_input-*.png"])
        found += [weights.parent for weights in root.glob("epochs/[0-9]*/*.safetensors")]
    if has_exported:
        found += _matches(root, ["model", "curves.png"])
    columns = next(read_rows(root / "metrics.csv"), {}) if root / "metrics.csv" in found else {}
    for split, was_run in (("eval", has_trained), ("test", has_exported), ("predict", has_trained)):
        if was_run or split in scored:
            logged = [*_json_object(root / f"{split}_results.json"), *columns]
            for name in dict.fromkeys(["", *set_names(logged, split)]):
                found += _matches(root / split / name, [*PREDICTIONS, *_MIDI])
                pictures = [f"{prefix_of(split, name)}_{kind}*.png" for kind in _PICTURES]
                found += _matches(root / "images", pictures)
    return found


def export_files(folder: Path) -> list[Path]:
    return _matches(folder, _EXPORT)


def is_saved_config(path: Path) -> bool:
    return _starts_with(path, b"# lightning.pytorch==")


def holds(checkpoint: Path, key: str) -> bool | None:
    """Whether a checkpoint's pickle mentions `key`, found without loading it; None if damaged."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            return any(key.encode() in archive.read(name) for name in pickles)
    except (OSError, *ARCHIVE_FAULTS):
        return None


def _has_results(root: Path, prefix: str) -> bool:
    """Hugging Face's Trainer uses the same file names, with other keys and another indent."""
    names = _json_object(root / f"{prefix}_results.json")
    if prefix in ("train", "all"):
        return "train_steps" in names and "train_steps_per_second" in names
    is_relits = f"{prefix}_steps_per_second" in names or _has_results(root, "train")
    is_indented_as_relits = _starts_with(root / f"{prefix}_results.json", b'{\n  "', b"{}")
    return is_relits and is_indented_as_relits and all(n.startswith(f"{prefix}_") for n in names)


def _json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _starts_with(path: Path, *heads: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(max(map(len, heads))).startswith(heads)


def _matches(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]
