"""PyTorch Lightning training for shared clusters.

Public names are those in `__all__` here and in the subpackages. Importing this loads no torch.
"""

from typing import TYPE_CHECKING, Any

from relit.runtime import log  # noqa: F401  Sets up the logger.
from relit.runtime.deprecation import MovedModules
from relit.runtime.errors import RelitError
from relit.runtime.signals import hold_signals

if TYPE_CHECKING:
    from relit.workflow import fit

__version__ = "0.2.0"
__all__ = ["RelitError", "fit", "hold_signals"]

MovedModules.install()


def __getattr__(name: str) -> Any:
    if name == "fit":
        from relit.workflow import fit

        return fit
    raise AttributeError(f"module 'relit' has no attribute {name!r}")
