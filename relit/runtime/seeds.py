"""Randomness as a function of position, so that no generator state needs saving."""

import hashlib
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derive(*key: int | str) -> int:
    """A 64-bit seed. Hashed, because torch's CPU generator reads only the low 32 bits."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little")


def digest(value: Any) -> str:
    """A short hash of JSON-like data, which may hold bytes."""
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()[:16]


def canonical_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=lambda data: hashlib.sha256(data).hexdigest())


def seed_globals(seed: int, device: torch.device | None = None) -> None:
    """Seed Python, NumPy, torch's CPU generator and that of the current `device`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # torch.manual_seed would also visit every backend, which costs far more.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def globals_kept() -> Iterator[None]:
    """Leave the host's generators as they were."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
