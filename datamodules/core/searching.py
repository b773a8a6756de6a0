"""Looking through a split for all of its bad records, without training."""

from collections.abc import Callable
from dataclasses import replace

from relit.runtime.progress import Progress
from relit.runtime.seeds import globals_kept

from ..pipeline.batching import LoadedBatcher, Report, StepBatcher
from ..pipeline.preparation import NothingLeft, Preparation
from ..pipeline.skipped import in_listing
from ..sources.faults import BadRecord
from ..streaming.batching import StreamBatcher
from ..streaming.order import StreamPlan
from ..streaming.reading import Stream

_AT_ONCE = 16


def search_split(
    configure: Callable[[], None],
    new_preparation: Callable[[], Preparation],
    split: str,
    sample: int | None,
) -> list[BadRecord]:
    """Prepare the split, and then do a loader's work on it, short of collating."""
    try:
        configure()
        prepared = (preparation := new_preparation()).examples(split)
    except NothingLeft as nothing:
        if nothing.split != split:
            raise
        return nothing.bad
    options, task, dataset = preparation.options, preparation.task, prepared.dataset
    work = task, split, options.seed, options.policy, options.label(split)
    batcher: StepBatcher
    if isinstance(dataset, Stream):
        shares = [share for source in dataset.plan.sources for share in source]
        if sample is None or sample >= sum(share.count for share in shares):
            # An epoch of a mixture would miss some records, and repeat others.
            dataset = replace(dataset, plan=StreamPlan([shares]))
        batcher = StreamBatcher(dataset, *work)
    elif task.transform is not None or task.parse is None:
        batcher = LoadedBatcher(dataset, *work)
    else:
        return prepared.bad
    count = len(batcher) if sample is None else min(sample, len(batcher))
    progress, report = Progress(f"checking {options.label(split)}: record", count), Report()
    try:
        for start in range(0, count, _AT_ONCE):
            positions = list(range(start, min(count, start + _AT_ONCE)))
            with globals_kept():
                batcher.sound_examples(0, positions, report)
            progress.advance(len(positions))
    finally:
        batcher.close()
    return prepared.bad + in_listing({met.slot: met.record for met in report.bad})
