"""The copy that a background save takes of the state on a card."""

from unittest import mock

import pytest
import torch

from relit.run.store import snapshot
from tests.support import pretend_gpu

pytestmark = pytest.mark.gpu


def copy_twice():
    weight, buffer, copies = torch.zeros(300, 7, device="cuda"), snapshot.Buffer(), []
    # A pretend tensor is a subclass, which would otherwise be left to copy itself.
    with mock.patch.object(snapshot, "_PLAIN_TYPES", (torch.Tensor, pretend_gpu.OnCuda)):
        for _ in range(2):
            copy = buffer.copy_of({"weight": weight.add_(1), "step": torch.tensor(3)})
            weight.add_(10)
            copies.append((copy["weight"].device.type, copy["weight"].unique().tolist()))
    size = buffer.size
    buffer.release()
    return copies, size


def test_a_snapshot_is_on_the_host_and_is_of_its_moment(on_card):
    copies, size = on_card(copy_twice)
    assert copies == [("cpu", [1.0]), ("cpu", [12.0])]
    assert 300 * 7 * 4 < size < 300 * 7 * 5
