"""The guard for callbacks that need whole parameters on every rank."""

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from relit.runtime.errors import RelitError


def refuse_sharding(callback: Callback, trainer: Trainer) -> None:
    if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy):
        raise RelitError(
            f"{type(callback).__name__}: {type(trainer.strategy).__name__} splits parameters "
            "across ranks; use DDP or one device, or remove this callback"
        )
