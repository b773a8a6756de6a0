"""A module that is built for sharding takes no memory, and has the values of an ordinary one."""

import pytest
import torch
from torch import nn

from relit.lit_modules import CausalLMModule
from relit.models.sharding.deferred import Deferred, deferring, values_of
from relit.run import checkpoints
from relit.run.export import export
from relit.run.weights import load_state, load_weights
from tests.sharding.cases import LLAMA, MIXTRAL
from tests.support import tiny_causal, tiny_lora

# On disk, these two name or split their weights otherwise than in memory.
NEOX = LLAMA | {"model_type": "gpt_neox", "tie_word_embeddings": False}
CONFIGS = {"llama": LLAMA, "gpt2": tiny_causal.GPT2, "neox": NEOX, "mixtral": MIXTRAL}


def in_memory(module):
    """The names of the matrices that hold their values."""
    return [
        name
        for name, weight in module.named_parameters()
        if weight.dim() > 1
        and (not isinstance(weight, Deferred) or isinstance(weight._shared.source, torch.Tensor))
    ]


def values(module):
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    return {name: values_of(tensor) for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("start", ["config", "folder", "lora"])
def test_weights_buffers_and_later_draws_are_those_of_an_ordinary_build(name, start, tmp_path):
    source = CONFIGS[name] if start == "config" else tiny_lora.save_base(tmp_path, CONFIGS[name])
    lora = {"r": 2, "target_modules": ["q_proj", "c_attn", "dense"]} if start == "lora" else None
    ordinary, draw = tiny_causal.module(source, lora=lora), torch.rand(3)
    with deferring():
        deferred = tiny_causal.module(source, lora=lora)
    assert torch.equal(torch.rand(3), draw)
    torch.testing.assert_close(values(deferred), values(ordinary), rtol=0, atol=0)
    assert in_memory(deferred) == []


def test_a_bfloat16_folder_is_widened_only_as_rows_are_taken(tmp_path):
    network = tiny_causal.module(LLAMA).model.bfloat16()
    network.save_pretrained(tmp_path)
    with deferring():
        module = CausalLMModule(tmp_path, tokenizer=tiny_causal.tokenizer())
    rows = values_of(module.model.lm_head.weight, slice(3, 7))
    assert rows.dtype == torch.float32 and rows.untyped_storage().nbytes() == rows.nbytes
    assert torch.equal(rows, network.lm_head.weight[3:7].float())
    assert in_memory(module) == []


def test_a_checkpoint_stays_on_disk_when_it_is_loaded(tmp_path):
    trained = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    checkpoints.save({"state_dict": trained.state_dict()}, tmp_path / "last.ckpt")
    with deferring():
        module = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    load_state(module, checkpoints.read(tmp_path / "last.ckpt")["state_dict"])
    torch.testing.assert_close(values(module), values(trained), rtol=0, atol=0)
    assert in_memory(module) == []


def test_the_export_of_a_users_module_stays_on_disk_too(tmp_path):
    def build():
        module = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 3), nn.Linear(3, 4))
        module[2].weight = module[0].weight
        return module

    export(trained := build(), tmp_path)
    with deferring():
        module = build()
    load_weights(module, tmp_path)
    torch.testing.assert_close(values(module), values(trained), rtol=0, atol=0)
    assert in_memory(module) == []


@pytest.mark.parametrize(
    "initialise",
    [
        nn.init.orthogonal_,
        nn.init.trunc_normal_,
        nn.init.eye_,
        lambda weight: weight.data.mul_(3).add_(1),
        lambda weight: weight.data[1].zero_(),
        lambda weight: weight.data.copy_(torch.arange(4.0)),
        lambda weight: setattr(weight, "data", weight.data.flip(0)),
    ],
)
def test_a_users_own_initialisation_is_never_lost(initialise):
    def build():
        torch.manual_seed(0)
        initialise((layer := nn.Linear(4, 4)).weight)
        return layer

    with deferring():
        deferred = build()
    torch.testing.assert_close(values(deferred), values(build()), rtol=0, atol=0)
