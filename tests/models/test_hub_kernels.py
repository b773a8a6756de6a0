"""No way of giving a network leads to a kernel from the hub."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import hub_kernels
from transformers.utils import is_kernels_available

from relit import RelitError
from relit.lit_modules import CausalLMModule
from tests.support import pretend_gpu, tiny_causal

pytestmark = pytest.mark.skipif(
    not is_kernels_available(), reason="transformers has no `kernels` package that it can use"
)


@pytest.fixture
def folder(tmp_path):
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**tiny_causal.LLAMA)).save_pretrained(
        tmp_path
    )
    return tmp_path


@pytest.fixture
def fetched(monkeypatch):
    """The kernels that were asked for. None of them arrives."""
    asked = []

    def fetch(what, *_, **__):
        asked.append(what)
        raise FileNotFoundError(what)

    monkeypatch.setattr("kernels.LayerRepository.load", fetch)
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch)
    return asked


def switch_modes_on_a_gpu(network):
    with pretend_gpu.active():
        network.cuda().train().eval().train()


def test_transformers_would_fetch_kernels(folder, fetched):
    switch_modes_on_a_gpu(AutoModelForCausalLM.from_pretrained(folder, use_kernels=True))
    assert fetched


@pytest.mark.parametrize("given", ["folder", "network", "wrapped network"])
def test_no_kernel_is_fetched(folder, fetched, given):
    source = folder if given == "folder" else AutoModelForCausalLM.from_pretrained(folder)
    if given == "wrapped network":
        source = torch.nn.Sequential(source)
    fetched.clear()
    switch_modes_on_a_gpu(CausalLMModule(source, tokenizer=tiny_causal.tokenizer()))
    assert not fetched


@pytest.mark.parametrize("name", ["model", "teacher"])
def test_no_kernel_is_fetched_for_an_assigned_network(folder, fetched, name):
    module = CausalLMModule(folder, tokenizer=tiny_causal.tokenizer())
    setattr(module, name, AutoModelForCausalLM.from_pretrained(folder))
    fetched.clear()
    switch_modes_on_a_gpu(module)
    assert not fetched


def test_a_stored_config_cannot_ask_for_a_kernel(folder, fetched):
    config = json.loads((folder / "config.json").read_text())
    config["attn_implementation"] = "kernels-community/flash-attn2"
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(RelitError, match=r"flash-attn2.*remove attn_implementation"):
        CausalLMModule(folder, tokenizer=tiny_causal.tokenizer())
    assert not fetched
