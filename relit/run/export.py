"""Weights that load without Lightning."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from safetensors.torch import save_model
from torch import nn

from relit.models.sharding.deferred import Deferred
from relit.run.finite import require_finite
from relit.run.ledger import Ledger
from relit.run.store.parts import write_part
from relit.run.store.tensors import identity
from relit.runtime import atomic
from relit.runtime.errors import RelitError

WEIGHTS_FILE = "model.safetensors"


@runtime_checkable
class WritesExport(Protocol):
    def _write_export(self, folder: Path) -> None: ...


def export(module: nn.Module, folder: Path) -> None:
    """Write a relit module's own export, or any other module's state dict.

    For a module that may be sharded, call it on what `readable_on_rank_zero` gives.
    """

    def write(partial: Path) -> None:
        if isinstance(module, WritesExport):
            module._write_export(partial)
        else:
            save_state(module, partial)

    require_finite(module, folder)
    replace_export(folder, write)


def save_state(module: nn.Module, folder: Path) -> None:
    """The state dict as one file. Deferred weights are in memory one at a time."""
    state = module.state_dict()
    if any(isinstance(value, Deferred) for value in state.values()):
        # Like safetensors, it keeps a tied weight under the first of its names.
        first = {identity(state[name]): name for name in sorted(state, reverse=True)}
        write_part({name: state[name] for name in sorted(first.values())}, folder / WEIGHTS_FILE)
    else:
        save_model(module, str(folder / WEIGHTS_FILE))


def exports_adapter(module: Any) -> bool:
    return getattr(module, "_exports_adapter", False)


def export_adapter(module: Any, folder: Path) -> None:
    require_finite(module, folder)
    replace_export(folder, module._write_adapter)


def replace_export(folder: Path, write: Callable[[Path], object]) -> None:
    """Put what `write` makes in place of an earlier export. A user's files in it stay."""
    folder = folder.resolve()  # A link stays a link.
    refuse_foreign_folder(folder)
    own = set(Ledger(folder).files())
    has_other_files = folder.exists() and not own.issuperset(folder.iterdir())
    # A shell that stands in the folder would be left in a deleted one.
    in_place = has_other_files or folder == Path.cwd() or folder.is_mount()
    with (_merging if in_place else atomic.replacing)(folder) as partial:
        partial.mkdir()
        write(partial)
        files = [path for path in partial.rglob("*") if path.is_file()]
        for path in files:
            # safetensors makes its files private. The new folder's mode shows the umask.
            with suppress(OSError):  # Some file systems have no modes.
                path.chmod(partial.stat().st_mode & 0o666)
        Ledger(partial).add(path.relative_to(partial).as_posix() for path in files)


def refuse_foreign_folder(folder: Path) -> None:
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not (is_free or _is_export(folder)):
        raise RelitError(f"{folder} is not an export of relit's; name a new or empty folder")


def _is_export(folder: Path) -> bool:
    """A run has a ledger too, and an export in its place would delete all that it lists."""
    ledger = Ledger(folder)
    names = ledger.names()
    if not names:  # A kill may have cut the first export short.
        return ledger.path.exists()
    has_model = any(name == "config.json" or name.endswith(".safetensors") for name in names)
    return has_model and "progress.json" not in names


@contextmanager
def _merging(folder: Path) -> Iterator[Path]:
    """Like `atomic.replacing`, but file by file, so that no other file is ever moved."""
    ledger, partial = Ledger(folder), atomic.partial_path(folder / "export")
    earlier = set(ledger.files()) - {ledger.path}
    ledger.add([])  # After a kill, the folder must still count as an export.
    try:
        with atomic.naming(folder):
            yield partial
        names = Ledger(partial).names()
        for path in (folder / name for name in sorted(names)):
            if os.path.lexists(path) and path not in earlier:
                raise RelitError(f"relit did not write {path}, and will not replace it; move it")
        ledger.add(names)
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True, parents=True)
            atomic.sync(partial / name)
            (partial / name).replace(folder / name)
        for path in earlier - {folder / name for name in names}:
            path.unlink()
        Ledger(partial).path.replace(ledger.path)
    finally:
        atomic.remove(partial)
