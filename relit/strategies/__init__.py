"""Lightning strategies for models that are larger than one device."""

from relit.strategies.sharded import ShardedStrategy

__all__ = ["ShardedStrategy"]
