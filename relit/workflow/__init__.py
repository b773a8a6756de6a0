"""What `relit fit` and `relit.fit` do around a Trainer."""

from .fitting import fit

__all__ = ["fit"]
