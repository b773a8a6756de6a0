"""`relit export RUN_OR_CHECKPOINT FOLDER`."""

import argparse
import shutil
from pathlib import Path

from relit.commands.console import quieten
from relit.lit_modules.core.checkpoint_export import export_checkpoint
from relit.run.directory import RunDirectory
from relit.run.export import refuse_foreign_folder, replace_export
from relit.run.ledger import LEDGER_FILE
from relit.run.weights import exported_checkpoint, newest_checkpoint
from relit.runtime.errors import RelitError
from relit.runtime.log import log


def main(argv: list[str]) -> None:
    description = "Write a checkpoint's weights as a folder that from_pretrained loads."
    parser = argparse.ArgumentParser("relit export", description=description)
    parser.add_argument(
        "source",
        metavar="RUN_OR_CHECKPOINT",
        type=Path,
        help="a .ckpt file, or a run directory: its final weights, or else its newest checkpoint",
    )
    parser.add_argument(
        "folder", metavar="FOLDER", type=Path, help="a new or empty folder, or an earlier export"
    )
    options = parser.parse_args(argv)
    quieten()
    folder = options.folder
    source = (
        _weights_of(RunDirectory(options.source)) if options.source.is_dir() else options.source
    )
    if source.is_dir() and folder.resolve().is_relative_to(source.resolve()):
        raise RelitError(f"{source} is all that is left to export; name a folder outside it")
    around = RunDirectory(folder.parent)
    if folder == around.model and around.progress.exists() and not around.is_foreign(folder):
        around.claim(folder)  # Otherwise that run could not put its own export there.
    refuse_foreign_folder(folder)
    if source.is_dir():
        others = shutil.ignore_patterns(LEDGER_FILE)
        replace_export(
            folder, lambda to: shutil.copytree(source, to, ignore=others, dirs_exist_ok=True)
        )
    else:
        export_checkpoint(source, folder)
    log.info(f"exported {source} to {folder}")


def _weights_of(run: RunDirectory) -> Path:
    found = exported_checkpoint(run) if run.finished else newest_checkpoint(run)
    if found is None and run.finished and run.model.is_dir():
        return run.model
    if found is None:
        raise RelitError(f"{run.root} has no checkpoint; give a run directory or a .ckpt file")
    return found
