"""Rotary embeddings whose frequencies follow the longest example of a call.

With `longrope` or `dynamic` scaling, one long example would change the outputs of all the others.
Examples may share a call only if each would get the same frequencies alone.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class RotaryScaling:
    """How a model's frequencies depend on length.

    Attributes:
        switches: Lengths past which a second set of frequencies takes over.
        stretches_from: A length past which every length has frequencies of its own.
    """

    switches: tuple[int, ...] = ()
    stretches_from: int | None = None

    @classmethod
    def of(cls, model: nn.Module) -> "RotaryScaling":
        switches, stretches = set(), set()
        for module in model.modules():
            if "rope_type" not in vars(module):
                continue
            config = vars(module).get("config")
            given = getattr(config, "rope_parameters", None) or {}
            # Some models have a set of parameters for each type of layer.
            for rope in [p for p in given.values() if isinstance(p, Mapping)] or [given]:
                kind = rope.get("rope_type", "default")
                if kind == "longrope" or (kind != "default" and "long_mscale" in rope):
                    switches.add(rope["original_max_position_embeddings"])
                if "dynamic" in kind:
                    stretches.add(vars(module)["original_max_seq_len"])
        return cls(tuple(sorted(switches)), min(stretches, default=None))

    @property
    def constant_up_to(self) -> int | None:
        """The longest length that has the frequencies of length 1, or None if all have."""
        return min(filter(None, (*self.switches, self.stretches_from)), default=None)

    def regime(self, length: int) -> tuple[int, int]:
        """Equal for two lengths that get the same frequencies."""
        stretch = max(0, length - self.stretches_from) if self.stretches_from else 0
        return sum(length > switch for switch in self.switches), stretch

    def reset(self, model: nn.Module) -> None:
        """Make the next call work its frequencies out anew. `dynamic` would keep longer ones."""
        if self.stretches_from:
            for module in model.modules():
                for name, length in vars(module).items():
                    if name.endswith("max_seq_len_cached") and length > self.stretches_from:
                        setattr(module, name, 0)
