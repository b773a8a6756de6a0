"""Training speed between two logged rows. Only a logged row makes the host wait for the device."""

import time
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import nn

from relit.models.flops import WorkCounter
from relit.runtime import devices, ranks
from relit.runtime.log import log


@cache  # Once in a process.
def hint_at_16_bits(device: torch.device, precision: str) -> None:
    if precision == "32-true" and devices.has_bfloat16_cores(device):
        log.info(
            "this run is in float32, but its card is built for bfloat16: for speed, add "
            "--config configs/overlays/gpu.yaml, or give the Trainer precision='bf16-mixed'"
        )


class Throughput:
    """The work of all ranks since the last row, over the time that it took.

    A restart begins anew, as its earlier steps ran in another process at another time.
    """

    def __init__(self, network: nn.Module, device: torch.device, precision: str) -> None:
        self._network, self._device = network, device
        self._peak_flops = devices.peak_flops(device, precision)
        self._work = WorkCounter(network)
        self._seconds = 0.0
        self._running_since: float | None = None

    def _start(self) -> None:
        if self._running_since is None:
            self._running_since = time.perf_counter()

    def stop(self) -> None:
        """Leave out what follows, such as a validation, until the next batch."""
        if self._running_since is not None:
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            self._seconds += time.perf_counter() - self._running_since
            self._running_since = None

    def add(self, batch: Mapping[str, Any]) -> None:
        """Call it before the batch is computed."""
        self._start()
        if not batch.get("filler"):
            self._work.add(batch)

    def flush(self) -> dict[str, float]:
        """The values to log. Every rank must call it, and all get the same."""
        self.stop()
        work, self._work = self._work, WorkCounter(self._network)
        on_card = self._device.type == "cuda"
        mine = (
            self._seconds,
            work.tokens,
            work.flops() if self._peak_flops else 0,
            self._peak_flops,
            torch.cuda.max_memory_allocated(self._device) if on_card else 0,
        )
        self._seconds = 0.0
        self._start()
        seconds, tokens, flops, peaks, memory = zip(*ranks.gathered(mine), strict=True)
        values = {"peak_memory_gib": max(memory) / 2**30} if on_card else {}
        if any(tokens):
            values["tokens_per_second"] = sum(tokens) / max(seconds)
        if any(flops) and all(peaks):
            values["peak_flops_percent"] = 100 * sum(flops) / max(seconds) / sum(peaks)
        return values
