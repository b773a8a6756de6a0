"""How modules, DataModules and callbacks cooperate without importing each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

# These entries of `DataInfo.task` are stored in exports' configs, so their names are a format.
WINDOW_SIZE = "relit_window_size"
PAIR_FORMAT = "relit_pair_format"


@dataclass(frozen=True)
class ModelInfo:
    """What a module tells its DataModule before any data is read.

    Attributes:
        tokenizer: The module's, if it has one.
        vocab_size: How many token ids the network embeds.
        max_positions: The longest input that it can read, if it has a limit.
        classes: The names of its outputs, from its config's `id2label`.
        task: Whatever else this task's DataModule has to know, by name.
        tokenizer_fault: Why the tokenizer beside the network did not load, if it did not.
    """

    tokenizer: Any = None
    vocab_size: int | None = None
    max_positions: int | None = None
    classes: tuple[str, ...] = ()
    task: Mapping[str, Any] = field(default_factory=dict)
    tokenizer_fault: str = ""


@dataclass(frozen=True)
class DataInfo:
    """What the data decides about the model. Checkpoints and exports keep it.

    Attributes:
        tokenizer: The one that the examples were made with.
        task: JSON values, each of which becomes the entry of that name in the network's config.
    """

    tokenizer: Any = None
    task: Mapping[str, Any] = field(default_factory=dict)


@runtime_checkable
class MeetsData(Protocol):
    """A module that takes part in the handshake."""

    def model_info(self) -> ModelInfo: ...

    def _meet_data(self, info: DataInfo) -> None: ...


@runtime_checkable
class WatchesSignals(Protocol):
    """A callback that lets long preparation stop early when the job is preempted."""

    def _watch(self, trainer: Any) -> None: ...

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


@runtime_checkable
class NamesExamples(Protocol):
    """A loader that can say what all ranks trained on in an epoch's micro-batches."""

    def _name_examples(self, epoch: int, start: int, stop: int) -> list[str]: ...


@runtime_checkable
class AveragesLosses(Protocol):
    """A module that keeps its own means of the training loss."""

    def _leave_out_step_if(self, skipped: Any) -> None:
        """`skipped` is a scalar on the device: 1 if the step just taken changed nothing."""
