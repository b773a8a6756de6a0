"""PyTorch Lightning training for shared clusters."""

from relit._errors import RelitError

__version__ = "0.1.0"
__all__ = ["RelitError"]
