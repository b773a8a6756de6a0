"""Published models on the pretend GPU, from the cache of a node that cannot reach the hub."""

import socket
import time
from unittest import mock

import pytest
from huggingface_hub import constants
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import cached_file

from tests.conftest import ROOT
from tests.gpu.test_recipes import command
from tests.gpu.watching import FirstStep
from tests.support import pretend_gpu, processes
from tests.support.small_recipes import small_data

pytestmark = pytest.mark.slow
MODELS = {
    "qa": "distilbert/distilbert-base-uncased",
    "qa-demo": "sentence-transformers/all-MiniLM-L6-v2",
    "causal-lm": "distilbert/distilgpt2",
    "translation": "google-t5/t5-small",
    "pixel-lm-continued": "HuggingFaceTB/SmolLM2-135M",
}


def one_step_of_each(folder):
    """By recipe: the first loss, the number of weights, and those with no usable gradient."""
    assert constants.ENDPOINT.startswith("http://127.0.0.1:") and not constants.HF_HUB_OFFLINE
    # The client asks again for each optional file that the cache lacks, and sleeps in between.
    mock.patch("huggingface_hub.utils._http.time", wraps=time, sleep=mock.Mock()).start()
    found = {}
    for recipe, model in MODELS.items():
        (folder / recipe).mkdir()
        data = small_data(recipe, folder / recipe) | {"num_workers": 0}
        options = [f"--config={ROOT}/configs/overlays/gpu.yaml", f"--model.pretrained={model}"]
        options += [f"--data.{name}={value}" for name, value in data.items()]
        options += ["--model.optimizer=torch.optim.SGD"]  # AdamW's state would take the longest.
        options += ["--trainer.fast_dev_run=true", "--trainer.accumulate_grad_batches=1"]
        options += [
            "--trainer.accelerator=cuda",
            "--trainer.callbacks=tests.gpu.watching.FirstStep",
        ]
        if recipe == "translation":
            options.append("--model.generation.max_new_tokens=2")
        with pretend_gpu.active():
            seen = command("fit", ROOT / f"configs/{recipe}.yaml", folder / recipe, *options)
        step = seen[FirstStep]
        unusable = [n for n, g in step.gradients.items() if g is None or not g.isfinite().all()]
        found[recipe] = step.losses[0], len(step.gradients), unusable
    return found


def test_published_models_train_and_evaluate_with_the_hub_unreachable(tmp_path, monkeypatch):
    for model in MODELS.values():
        AutoConfig.from_pretrained(model)
        AutoTokenizer.from_pretrained(model)
        cached_file(model, "model.safetensors")
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))  # The port is ours, and nothing listens on it.
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        # The address is read on import, so only a fresh interpreter sees it.
        (found,) = processes.run(one_step_of_each, tmp_path, fresh=True)
    for recipe, (loss, weights, unusable) in found.items():
        assert 0 < loss < 20 and weights > 50 and unusable == [], recipe
