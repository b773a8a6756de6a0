"""One pass over a split, in which every example counts once on any number of ranks."""

import math
import shutil
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from io import BufferedIOBase
from pathlib import Path
from typing import Any, Protocol

import torch
from torchmetrics import Metric

from relit.runtime import atomic, ranks
from relit.runtime.errors import RelitError
from relit.tasks.batches import Batch

from .losses import Term, vector


@dataclass
class Evaluated:
    """What a module makes of one batch.

    Attributes:
        terms: Sums and counts. Each name's mean over the whole split is reported.
        outputs: One per example, on the host; or none, if the terms say everything.
    """

    terms: dict[str, Term]
    outputs: list[Any] = field(default_factory=list)


@dataclass
class Summary:
    """What a module makes of a whole split.

    Attributes:
        metrics: They are logged and stored with the split's prefix, as in `test_f1`.
        files: By name in the split's folder: text, bytes or an open binary file, a JSON value, or
            for `.jsonl` a list of them.
    """

    metrics: dict[str, float]
    files: dict[str, Any] = field(default_factory=dict)


class Collector(Protocol):
    """Reduces outputs that are too large to keep. It is given all ranks' outputs at each batch."""

    def add(self, outputs: list[Any]) -> None: ...

    def finish(self) -> list[Any]: ...


class EvaluationPass:
    def __init__(self, collector: Collector | None = None) -> None:
        self.collector = collector
        self._seconds, self._start = 0.0, time.perf_counter()
        self._terms: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._outputs: list[tuple[int, Any]] = []
        self.batches = 0
        self._examples = 0

    def pause(self) -> None:
        """Stop the clock while another named set is evaluated."""
        self._seconds += time.perf_counter() - self._start

    def resume(self) -> None:
        self._start = time.perf_counter()

    def add(self, batch: Batch, evaluated: Evaluated) -> None:
        self.batches += 1
        if not batch.get("filler"):
            self._keep(batch, evaluated)
        # A filler has outputs too, so that all ranks take part.
        if self.collector is not None and evaluated.outputs:
            self.collector.add(_in_input_order(ranks.gathered(self._outputs)))
            self._outputs = []

    def _keep(self, batch: Batch, evaluated: Evaluated) -> None:
        for name, term in evaluated.terms.items():
            # A score may have been counted on the host, so its total need not be a tensor.
            devices = [one.device for one in term if isinstance(one, torch.Tensor)]
            self._terms[name].append(vector(list(term), (*devices, torch.device("cpu"))[0]))
        # A foreign loader gives no positions, so its outputs stay in order of arrival.
        arrival = range(self._examples, self._examples + len(evaluated.outputs))
        index = batch.get("index", arrival)
        if evaluated.outputs:
            if len(evaluated.outputs) != len(index):
                raise RelitError(
                    f"evaluate_batch gives {len(evaluated.outputs)} outputs for {len(index)} "
                    "examples; give one for each, or none"
                )
            self._outputs += zip(index, evaluated.outputs, strict=True)
        self._examples += len(index)

    def gather(self) -> tuple[dict[str, float], list[Any]]:
        """Each term's mean where it has a count, and the outputs in input order; on every rank."""
        mine = {name: torch.stack(rows).cpu().tolist() for name, rows in self._terms.items()}
        by_rank = ranks.gathered((mine, self._outputs, self._examples))
        means = {}
        for name in dict.fromkeys(name for terms, _, _ in by_rank for name in terms):
            rows = [row for terms, _, _ in by_rank for row in terms.get(name, [])]
            if count := math.fsum(size for _, size in rows):
                means[name] = math.fsum(total for total, _ in rows) / count
        self._examples = sum(examples for _, _, examples in by_rank)
        if self.collector is not None:
            return means, self.collector.finish()
        return means, _in_input_order([outputs for _, outputs, _ in by_rank])

    def speed(self) -> dict[str, float]:
        """Call it after `gather` and the post-processing, which count too."""
        runtime = self._seconds + time.perf_counter() - self._start
        # A foreign loader's batches may not say how many examples they hold.
        samples = {"samples_per_second": self._examples / runtime} if self._examples else {}
        return {"runtime": runtime, **samples, "steps_per_second": self.batches / runtime}


def _in_input_order(by_rank: list[list[tuple[int, Any]]]) -> list[Any]:
    indexed = [pair for outputs in by_rank for pair in outputs]
    return [output for _, output in sorted(indexed, key=lambda pair: pair[0])]


def write_file(path: Path, content: Any) -> None:
    """Write one of a summary's `files`."""
    if isinstance(content, BufferedIOBase):
        with content, atomic.replacing(path) as partial, partial.open("wb") as file:
            content.seek(0)
            shutil.copyfileobj(content, file)
    elif isinstance(content, str) and path.suffix != ".json":
        atomic.write_text(path, content)
    elif isinstance(content, bytes):
        atomic.write_bytes(path, content)
    else:
        atomic.write_json(path, content)


def perplexity(mean_nll: float) -> float:
    # Unlike math.exp, torch's gives infinity where it overflows.
    return torch.tensor(mean_nll, dtype=torch.float64).exp().item()


def scores(metrics: Mapping[str, Metric], *arguments: Any) -> dict[str, float]:
    """Run each metric on a whole split. One that gives a dict is flattened to `<name>_<key>`."""
    flat = {}
    for name, template in metrics.items():
        metric = template.clone()
        metric.reset()
        # Every rank already holds the whole split.
        metric.distributed_available_fn = lambda: False
        metric.update(*arguments)
        result = metric.compute()
        for key, value in (result if isinstance(result, Mapping) else {"": result}).items():
            flat["_".join(filter(None, [name, key]))] = float(value)
    return flat
