"""Rotary scaling that follows the length: every example must get what it would get alone."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM

from relit import RelitError
from relit.models.generation import generate
from relit.models.packing.decoders import UnpaddedDecoder
from relit.models.pixel import PatchBatch
from tests.models import test_pixel_networks_lm as pixel
from tests.support.tiny_seq2seq import END, alone

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.4}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": END}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 12}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [6.0] * 4, "factor": 4.0}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}
MODELS = {
    "phi3": {"original_max_position_embeddings": 12, "max_position_embeddings": 48}
    | {"rope_parameters": LONGROPE},
    "llama": {"max_position_embeddings": 12, "rope_parameters": DYNAMIC},
    "gemma3_text": {"max_position_embeddings": 12, "head_dim": 8, "num_hidden_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"]}
    | {"rope_parameters": {"sliding_attention": {"rope_theta": 100.0}, "full_attention": DYNAMIC}},
}
# 13 is past the limit only by its last token, and 20 comes after a longer one.
LENGTHS = [5, 30, 12, 13, 1, 20, 9, 29]


def tiny(kind):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **copy.deepcopy(SIZES | MODELS[kind]))
    return AutoModelForCausalLM.from_config(config).eval()


def gradient(model, loss):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("kind", MODELS)
def test_losses_and_gradients_are_those_of_each_example_alone(kind, packing):
    model = tiny(kind)
    ids = torch.randint(3, 50, (len(LENGTHS), max(LENGTHS)))
    losses, expected = [], 0
    for row, length in zip(ids, LENGTHS, strict=True):
        fresh = copy.deepcopy(model)  # `dynamic` remembers the longest that it has seen.
        logits = fresh(row[None, :length]).logits[0, :-1]
        losses.append(cross_entropy(logits, row[1:length], reduction="none"))
        expected = expected + gradient(fresh, losses[-1].sum())
    runner = UnpaddedDecoder(model, packing)
    for _ in range(2):
        scored = runner(ids, LENGTHS)
        torch.testing.assert_close(scored.scores().nll, torch.cat(losses), atol=1e-4, rtol=1e-4)
        assert (gradient(model, scored.loss()) - expected).norm() < 1e-5 * expected.norm()
    assert runner.strategy == ("packed" if packing else "sorted")


def test_a_long_prompt_does_not_change_the_text_of_the_others():
    model, settings = tiny("phi3"), {"max_new_tokens": 6, "min_new_tokens": 6}
    prompts = [torch.randint(3, 50, (length,)).tolist() for length in (3, 20, 9, 5, 11)]
    expected = [alone(model, prompt, settings) for prompt in prompts]
    assert [ids for ids, _ in generate(model, prompts, settings)] == expected


def test_a_pixel_model_refuses_a_text_that_would_rescale_the_others():
    model = pixel.tiny({"rope_parameters": dict(LONGROPE), "max_position_embeddings": 48})
    model(PatchBatch.collate([pixel.NO_IMAGE], tokens=[[3] * 11]))
    with pytest.raises(RelitError, match="12 tokens but the model has room for 11"):
        model(PatchBatch.collate([pixel.NO_IMAGE], tokens=[[3] * 12]))
