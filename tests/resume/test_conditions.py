"""A resume names the changes of machine and kernels that will make it end on other bytes."""

import pytest
import torch

from tests.resume.test_requeue_own_module import fit, interrupt
from tests.support import pretend_gpu


@pytest.fixture(autouse=True)
def torch_as_it_was(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Lightning would set it for good.
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("now", [True, "warn", False])
def test_a_change_of_deterministic_is_named(now, tmp_path, caplog):
    interrupt(tmp_path, 3, deterministic=True)
    fit(tmp_path, deterministic=now)
    assert (f"deterministic was True and is now {now!r}" in caplog.text) == (now is not True)
    assert ("other bytes" in caplog.text) == (now is not True)


def test_another_card_is_named(tmp_path, caplog, monkeypatch):
    with pretend_gpu.active(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_name", lambda *_: "A100")
        interrupt(tmp_path, 3, accelerator="cuda", inference_mode=False)
        patch.setattr(torch.cuda, "get_device_name", lambda *_: "H100")
        fit(tmp_path, accelerator="cuda", inference_mode=False)
    assert "the card was 'A100' and is now 'H100'" in caplog.text
