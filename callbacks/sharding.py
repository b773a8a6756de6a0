"""The guard for callbacks that know the parameters of no sharding strategy but relit's."""

from lightning.pytorch import Callback, Trainer

from relit.runtime.errors import RelitError
from relit.strategies.refusals import OTHER_SHARDING


def refuse_sharding(callback: Callback, trainer: Trainer) -> None:
    if isinstance(trainer.strategy, OTHER_SHARDING):
        raise RelitError(
            f"{type(callback).__name__}: {type(trainer.strategy).__name__} splits parameters "
            "across ranks; use ShardedStrategy, DDP or one device, or remove this callback"
        )
