"""The variable-length kernel's path on the pretend GPU, against stock models and faulty kernels."""

import copy
from itertools import count

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModel, masking_utils

from relit.models.packing import flash_probe
from relit.models.packing.attention import PackedMask, packed_attention
from relit.models.packing.layout import PackedLayout, PaddedRows
from relit.models.packing.mode import packed_inputs, packing_mode
from relit.models.packing.windows import sliding_window
from tests.support import pretend_gpu

LENGTHS = [11, 30, 1, 17]
SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 32, "pad_token_id": 1, "initializer_range": 0.2}
SHARED_KEYS = {"num_key_value_heads": 1}
MODELS = {
    "bert": ({}, {"varlen"}),
    "gpt2": ({"hidden_size": 100, "initializer_range": 0.08}, {"varlen"}),  # Heads of width 50.
    "llama": (SHARED_KEYS, {"varlen"}),
    "mistral": (SHARED_KEYS | {"sliding_window": 4}, {"varlen +window"}),
    "modernbert": (
        {"local_attention": 6, "global_attn_every_n_layers": 2},
        {"varlen", "varlen +window"},
    ),
    # Its values are narrower than its keys.
    "deepseek_v3": (
        {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8, "num_key_value_heads": 2}
        | {"q_lora_rank": 8, "kv_lora_rank": 8},
        {"varlen"},
    ),
}


@pytest.fixture(autouse=True)
def unprobed(monkeypatch):
    monkeypatch.setattr(flash_probe, "_verdicts", {})


def error(actual, expected):
    return ((actual.cpu().float() - expected).norm() / expected.norm()).item()


def gradient(model, output):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    (output * weights.to(output.device)).sum().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).cpu()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.04), (torch.float16, 0.005)])
@pytest.mark.parametrize("kind", MODELS)
def test_models_take_the_kernel_and_equal_one_example_at_a_time(kind, dtype, tolerance, caplog):
    settings, paths = MODELS[kind]
    torch.manual_seed(0)
    stock = AutoModel.from_config(AutoConfig.for_model(kind, **SIZES | settings)).eval()
    model, ids = copy.deepcopy(stock), torch.randint(2, 50, (len(LENGTHS), max(LENGTHS)))
    expected = torch.cat([stock(ids[None, i, :n])[0][0] for i, n in enumerate(LENGTHS)])
    expected_gradient = gradient(stock, expected)
    with pretend_gpu.active():
        model.cuda()
        for _ in range(2):  # The first call probes.
            rows = PaddedRows({"input_ids": ids.cuda()}, LENGTHS)
            pretend_gpu.attention.clear()
            with torch.autocast("cuda", dtype), packing_mode(model, rows.layout):
                output = model(**packed_inputs(model, rows), use_cache=False)[0][0]
        assert set(pretend_gpu.attention) == paths
        assert error(output, expected) < tolerance
        assert error(gradient(model, output), expected_gradient) < tolerance
    assert not [record for record in caplog.records if record.name == "relit"]


def test_only_a_plain_sliding_window_is_taken_for_one():
    causal = masking_utils.sliding_window_causal_mask_function
    both_ways = masking_utils.sliding_window_bidirectional_mask_function
    assert sliding_window(causal(4), 4) == (3, 0)
    assert sliding_window(both_ways(4), 4) == (4, 4)
    chunked = masking_utils.chunked_causal_mask_function(4, torch.zeros(1))
    with_first_token = masking_utils.or_masks(causal(4), lambda batch, head, query, key: key == 0)
    assert [sliding_window(f, 4) for f in (causal(5), chunked, with_first_token)] == [None] * 3


def heads(device):
    generator = torch.Generator().manual_seed(0)
    host = [torch.randn(sum(LENGTHS), n, 8, generator=generator) for n in (4, 2, 2)]
    return [x.to(device).requires_grad_() for x in host]


def attend(*inputs, dropout=0.0):
    layout = PackedLayout(LENGTHS, inputs[0].device)
    with torch.autocast("cuda", torch.bfloat16, enabled=inputs[0].is_cuda):
        return packed_attention(*inputs, PackedMask(layout, layout), causal=True, dropout=dropout)


def output_and_gradients(device, run=attend):
    inputs = heads(device)
    output = run(*inputs).float()
    results = (output, *torch.autograd.grad(output.square().sum(), inputs))
    return torch.cat([x.flatten() for x in results]).detach().cpu()


def refuse(kernel, arguments):
    raise RuntimeError("no kernel image is available\nfor this card")


def given(**changes):
    return lambda kernel, arguments: kernel(arguments | changes)


def wider_window(kernel, arguments):
    left = arguments["window_size_left"]
    return kernel(arguments | {"window_size_left": left and left + 1})


def scaled_key_gradient(factors):
    def run(kernel, arguments):
        query, key, value = kernel(arguments)
        return query, key * next(factors), value

    return run


def break_kernel(monkeypatch, direction, fault):
    kernel = getattr(pretend_gpu, f"_flash_{direction}")
    monkeypatch.setattr(pretend_gpu, f"_flash_{direction}", lambda a: fault(kernel, a))


@pytest.mark.parametrize(
    ("direction", "fault", "reason"),
    [
        ("forward", refuse, "(no kernel image is available)"),
        ("backward", refuse, "(no kernel image is available)"),
        ("forward", given(is_causal=False), "its output is off"),
        ("forward", given(scale=None), "its output is off"),
        ("forward", wider_window, "its output is off"),
        ("backward", wider_window, "its gradient for queries is off"),
        ("backward", scaled_key_gradient(count(1.1, 0)), "its gradient for keys is off"),
        ("backward", scaled_key_gradient(count(torch.nan)), "its gradient for keys is off"),
    ],
)
def test_a_faulty_kernel_is_reported_once_and_not_used(
    direction, fault, reason, monkeypatch, caplog
):
    expected = output_and_gradients("cpu")
    break_kernel(monkeypatch, direction, fault)
    with pretend_gpu.active():
        assert error(output_and_gradients("cuda"), expected) < 0.02
        pretend_gpu.attention.clear()
        output_and_gradients("cuda")
    assert set(pretend_gpu.attention) == {"sdpa"}
    (message,) = caplog.messages
    assert reason in message and "bfloat16" in message


@pytest.mark.parametrize(
    ("direction", "fault", "reason"),
    [
        ("forward", given(dropout_p=0.0), "it drops 0%"),
        ("backward", given(rng_state=[7]), "its gradient for queries is off"),
    ],
)
def test_faulty_dropout_costs_only_the_calls_with_dropout(
    direction, fault, reason, monkeypatch, caplog
):
    break_kernel(monkeypatch, direction, fault)
    with pretend_gpu.active():
        for _ in range(2):
            pretend_gpu.attention.clear()
            attend(*heads("cuda"), dropout=0.1)
            attend(*heads("cuda"))
    assert set(pretend_gpu.attention) == {"sdpa +dropout", "varlen"}
    (message,) = caplog.messages
    assert reason in message


def test_a_kernel_that_varies_is_refused_only_under_deterministic(monkeypatch, caplog):
    break_kernel(monkeypatch, "backward", scaled_key_gradient(1 + n % 5 / 300 for n in count()))
    paths = []
    with pretend_gpu.active():
        for deterministic in (False, True):
            torch.use_deterministic_algorithms(deterministic)
            try:
                for _ in range(2):
                    pretend_gpu.attention.clear()
                    attend(*heads("cuda"))
            finally:
                torch.use_deterministic_algorithms(False)
            paths += pretend_gpu.attention
    assert paths == ["varlen", "sdpa"]
    assert "not deterministic" in caplog.text


def test_running_out_of_memory_is_no_verdict(monkeypatch):
    def full(kernel, arguments):
        raise torch.OutOfMemoryError

    break_kernel(monkeypatch, "forward", full)
    with pretend_gpu.active(), pytest.raises(torch.OutOfMemoryError):
        attend(*heads("cuda"))
    assert not flash_probe._verdicts


@pytest.mark.parametrize("within", ["training", "checkpointing", "inference mode"])
def test_the_probe_leaves_no_trace(within, caplog):
    def run(*inputs):
        if within == "checkpointing":
            return checkpoint(attend, *inputs, dropout=0.5, use_reentrant=False)
        return attend(*inputs, dropout=0.5)

    results = []
    with pretend_gpu.active():
        for _ in range(2):  # Only the first call probes.
            torch.manual_seed(0)
            pretend_gpu.attention.clear()
            if within == "inference mode":
                with torch.inference_mode():
                    result = run(*heads("cuda")).cpu()
            else:
                result = output_and_gradients("cuda", run)
            results.append((result, torch.get_rng_state()))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert set(pretend_gpu.attention) == {"varlen +dropout"}
    assert not caplog.messages
