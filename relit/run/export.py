"""Weights that load without Lightning."""

from pathlib import Path
from typing import Protocol, runtime_checkable

from safetensors.torch import save_model
from torch import nn

from relit.runtime import atomic

WEIGHTS_FILE = "model.safetensors"


@runtime_checkable
class WritesExport(Protocol):
    def _write_export(self, folder: Path) -> None: ...


def export(module: nn.Module, folder: Path) -> None:
    """Replace `folder` with a relit module's own export, or any other module's state dict."""
    with atomic.replacing(folder) as partial:
        partial.mkdir()
        if isinstance(module, WritesExport):
            module._write_export(partial)
        else:
            save_model(module, str(partial / WEIGHTS_FILE))
