"""Losses as sums and counts, divided only once the whole step or the whole set is known."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from relit.models.packing.layout import to_device
from relit.runtime import ranks
from relit.runtime.errors import RelitError

_MOST_STEPS_ON_DEVICE = 1000


class Term(NamedTuple):
    """A sum over a batch, never a mean, and the number of things summed."""

    total: Tensor
    size: int | Tensor


def check_label_smoothing(label_smoothing: float) -> None:
    if not 0 <= label_smoothing < 1:
        raise RelitError(f"label_smoothing must be from 0 to below 1, not {label_smoothing}")


def check_terms(
    owner: str,
    terms: Mapping[str, Term],
    weights: Mapping[str, float],
    counts: Mapping[str, int] | None,
    may_wait: bool,
) -> None:
    """Refuse terms that the data's `counts` would scale wrongly, which nothing else would show."""
    if not (isinstance(terms, Mapping) and terms):
        raise RelitError(f"{owner}.loss_terms must return a dict of Term(total, size)")
    for name, term in terms.items():
        about = f"{owner}.loss_terms gives {name!r}"
        if not (isinstance(term, Term) and isinstance(term.total, Tensor) and not term.total.dim()):
            raise RelitError(f"{about}, which must be Term(total, size) with a scalar tensor total")
        if name not in weights:
            raise RelitError(f"{about}, but its term_weights name only {', '.join(weights)}")
        if counts is None:
            continue
        if name not in counts:
            raise RelitError(f"{about}, but the data's count_targets names only {list(counts)}")
        is_readable = may_wait or not isinstance(term.size, Tensor) or term.size.is_cpu
        if is_readable and int(term.size) != counts[name]:
            raise RelitError(
                f"{about} as a sum over {int(term.size):,}, but the data's count_targets counts "
                f"{counts[name]:,} in the same batch"
            )


def vector(values: list[Any], device: torch.device) -> Tensor:
    """Host numbers or device scalars as one float32 tensor on `device`, with no sync."""
    numbers = [value for value in values if not isinstance(value, Tensor)]
    uploaded = to_device(torch.tensor(numbers, dtype=torch.float32), device)
    if len(numbers) == len(values):
        return uploaded
    rest = iter(uploaded)
    return torch.stack(
        [v.detach().float() if isinstance(v, Tensor) else next(rest) for v in values]
    )


def scaled(values: Tensor, factor: float) -> Tensor:
    """The product, without the kernel launches that the usual factor of 1 would cost."""
    return values if factor == 1 else values * factor


def with_total(means: dict[str, float], weights: Mapping[str, float]) -> dict[str, float]:
    """Add `loss`, the weighted sum of the components that are present."""
    present = [name for name in weights if name in means]
    total = {"loss": sum(weights[name] * means[name] for name in present)} if present else {}
    return total | means


class LossHistory:
    """Each component's sum and count over all ranks: for a step, since the last log, and overall.

    Tensors are [2, components + 1]: sums above counts, and last the number of examples.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self._open_step: Tensor | None = None
        # Steps that are still on the device, and whether each was skipped, where that is known.
        self._closed_steps: list[Tensor] = []
        self._skipped: dict[int, Tensor] = {}
        # The rest is on the host.
        self._last_step: Tensor | None = None
        self._unlogged: Tensor | None = None
        self._overall: Tensor | None = None  # float64

    def add(self, terms: Mapping[str, Term], examples: int, weight: float) -> None:
        self.names = list(terms)
        device = next(iter(terms.values())).total.device
        totals, sizes = zip(*terms.values(), strict=True)
        batch = scaled(vector([*totals, 0, *sizes, examples], device).view(2, -1), weight)
        self._open_step = batch if self._open_step is None else self._open_step + batch

    def close_step(self) -> None:
        if self._open_step is None:  # A subclass has a `training_step` of its own.
            return
        if len(self._closed_steps) >= _MOST_STEPS_ON_DEVICE:
            self._fetch_steps()
        self._closed_steps.append(ranks.summed(self._open_step))
        self._open_step = None

    def leave_out_step_if(self, skipped: Tensor) -> None:
        """Drop the step just closed from all means if the scalar `skipped` turns out to be 1."""
        if self._closed_steps:
            self._skipped[len(self._closed_steps) - 1] = skipped

    def _fetch_steps(self) -> None:
        if not self._closed_steps:
            return
        flags = torch.stack(list(self._skipped.values())).tolist() if self._skipped else []
        skipped = dict(zip(self._skipped, flags, strict=True))
        # Adding one at a time keeps the rounding independent of when steps are fetched.
        for number, step in enumerate(torch.stack(self._closed_steps).cpu()):
            if not skipped.get(number):
                self._last_step = step = step.clone()
                self._unlogged = step if self._unlogged is None else self._unlogged + step
        self._closed_steps, self._skipped = [], {}

    def flush(self, weights: Mapping[str, float]) -> dict[str, float]:
        """The last step's means, and as `<name>_aggr` those since the previous flush."""
        self._fetch_steps()
        if self._unlogged is None or self._last_step is None:
            return {}
        unlogged, self._unlogged = self._unlogged.double(), None
        self._overall = unlogged if self._overall is None else self._overall + unlogged
        since = {f"{name}_aggr": mean for name, mean in self._means(unlogged, weights).items()}
        return self._means(self._last_step.double(), weights) | since

    def summary(self, weights: Mapping[str, float]) -> dict[str, float]:
        if self._overall is None:
            return {}
        examples = int(self._overall[1, -1])
        return self._means(self._overall, weights) | ({"samples": examples} if examples else {})

    def state_dict(self) -> dict[str, Any]:
        self._fetch_steps()
        tensors = {"last": self._last_step, "unlogged": self._unlogged, "overall": self._overall}
        return {"names": self.names} | tensors

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.names, self._open_step = state["names"], None
        self._closed_steps, self._skipped = [], {}
        self._last_step, self._unlogged = state["last"], state["unlogged"]
        self._overall = state["overall"]

    def _means(self, sums: Tensor, weights: Mapping[str, float]) -> dict[str, float]:
        columns = zip(self.names, sums.T.tolist(), strict=False)
        return with_total({name: total / max(n, 1) for name, (total, n) in columns}, weights)
