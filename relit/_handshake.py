"""How modules, DataModules and callbacks cooperate without importing each other."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable


@dataclass(frozen=True)
class ModelOffer:
    """What a module tells its DataModule before any data is read."""

    tokenizer: Any = None
    vocab_size: int | None = None
    max_positions: int | None = None
    unanswerable: bool = True


@dataclass(frozen=True)
class DataOffer:
    """What the DataModule answers once it has read the data."""

    tokenizer: Any = None


@runtime_checkable
class Negotiates(Protocol):
    """A module that takes part in the handshake."""

    def _offer(self) -> ModelOffer: ...

    def _accept(self, offer: DataOffer) -> None: ...


@runtime_checkable
class WatchesSignals(Protocol):
    """A callback that lets long preparation stop early when the job is preempted."""

    def _watch(self) -> None: ...

    def _signalled(self) -> bool: ...

    def _leave_if_signalled(self, trainer: Any) -> None: ...


@runtime_checkable
class FollowsTrainer(Protocol):
    """A loader that takes its position from the trainer, and so resumes exactly."""

    batch_size: int

    def _follow(self, trainer: Any) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...
