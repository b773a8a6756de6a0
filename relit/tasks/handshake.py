"""How modules, DataModules and callbacks cooperate without importing each other."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

from relit.tasks.pairs import PairFormat
from relit.tasks.qa_windows import WindowSize


@dataclass(frozen=True)
class PixelOffer:
    """A pixel module's task, and its network's `PatchConfig`."""

    task: Literal["reconstruct", "continue", "generate", "classify"]
    config: Any


@dataclass(frozen=True)
class PixelAnswer:
    """What the data decides about a pixel model, and is exported with it."""

    rendering: dict[str, Any] | None = None
    label_set: dict[str, Any] | None = None
    photo_mask_ratio: float | None = None


@dataclass(frozen=True)
class ModelOffer:
    """What a module tells its DataModule before any data is read."""

    tokenizer: Any = None
    vocab_size: int | None = None
    max_positions: int | None = None
    unanswerable: bool = True
    # It scores continuations, so evaluation data has to mark its prompts.
    needs_prompts: bool = False
    pixels: PixelOffer | None = None
    pair_format: PairFormat | None = None  # As the model was last trained.


@dataclass(frozen=True)
class DataOffer:
    """What the DataModule answers once it has read the data."""

    tokenizer: Any = None
    pixels: PixelAnswer | None = None
    pair_format: PairFormat | None = None
    window_size: WindowSize | None = None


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
class DrawsPictures(Protocol):
    """A module that `ImageLogger` can show."""

    picture_caption: str

    def pictures(self, batch: Any, limit: int, predict: bool) -> list[dict[str, Any]]:
        """For up to `limit` examples, uint8 RGB arrays by name; only the input unless `predict`."""


@runtime_checkable
class FollowsTrainer(Protocol):
    """A loader that takes its position from the trainer, and so resumes exactly."""

    batch_size: int

    def _follow(self, trainer: Any) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
