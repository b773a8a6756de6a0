"""Lightning's advice that does not apply to a relit run."""

import logging
import re
import warnings

_NEEDLESS = (
    r".*`isinstance\(treespec, LeafSpec\)` is deprecated",
    # relit logs each epoch's last step whatever the interval.
    r"The number of training batches .* is smaller than the logging interval",
    r"The `srun` command is available on your system but is not used",
    r"Total length of `NoValidationData` across ranks is zero",
    r"Starting from v1\.9\.0, `tensorboardX` has been removed",
)
# Requeue brings these about: it resumes from that directory, and exactly only with that search.
_NEEDLESS_WITH_REQUEUE = (
    r"Checkpoint directory .* exists and is not empty",
    r".*find_unused_parameters=True was specified",
)
# These are routine notes, never warnings. The command says what matters of them in its own lines.
_BOILERPLATE = re.compile(
    r"(\[rank: \d+\] )?Seed set to|[GT]PU available: |Using \w+ Automatic Mixed Precision"
    r"|`Trainer\.fit` stopped: `max_|`Trainer\(\w+=1\.0\)` was configured"
    r"|Loading `train_dataloader` to estimate|-+\ndistributed_backend="
    r"|Restoring states from|Restored all states|\s*Detected KeyboardInterrupt"
)


class NoValidationData(list[None]):
    """An empty loader. Lightning's warning names its class, which tells it from a user's own."""


def hide_needless_advice() -> None:
    """Call it before a Trainer is made, which is when some of the advice comes.

    Only these messages from Lightning's own code are hidden, and the user's own filters win.
    """
    for message in _NEEDLESS:
        warnings.filterwarnings("ignore", message, module=r"lightning\.", append=True)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_no_advertisement)


def hide_boilerplate() -> None:
    """Only for the command, as a program's output is its author's to choose."""
    for name in ("pytorch.utilities.rank_zero", "fabric.utilities.seed"):
        logging.getLogger(f"lightning.{name}").addFilter(_is_no_boilerplate)


def hide_advice_against_resuming() -> None:
    for message in _NEEDLESS_WITH_REQUEUE:
        warnings.filterwarnings("ignore", message, append=True)


def hide_advice_on_tensor_cores() -> None:
    """Lightning gives it in any precision. relit's modules give their own hint, in float32 only."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_not_on_tensor_cores)


def _is_no_boilerplate(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO or not _BOILERPLATE.match(record.getMessage())


def _is_not_on_tensor_cores(record: logging.LogRecord) -> bool:
    return "that has Tensor Cores" not in record.getMessage()


def _is_no_advertisement(record: logging.LogRecord) -> bool:
    return "Tip: For seamless cloud" not in record.getMessage()
