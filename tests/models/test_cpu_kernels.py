"""The CPU stand-ins against torch's own operations."""

import copy
from importlib import import_module
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from relit.models.cpu import fixed_weights, kernels, sparse
from relit.models.packing.attention import PackedMask, packed_attention
from relit.models.packing.layout import PackedLayout


@pytest.fixture
def onednn(monkeypatch):
    """Take the oneDNN path on any processor and at any size."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(kernels, "_mkl_is_slow", lambda: True)
    monkeypatch.setattr(kernels, "_MIN_MULTIPLICATIONS", 1)
    torch.manual_seed(0)


def with_gradients(output, *inputs):
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, *torch.autograd.grad(output, inputs, upstream)


def with_second_gradients(output, *inputs):
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    first = torch.autograd.grad(output, inputs, upstream, retain_graph=True)
    again = torch.autograd.grad(output, inputs, upstream, create_graph=True)
    return output, first, torch.autograd.grad(sum(g.square().sum() for g in again), inputs)


@pytest.mark.parametrize("layer_class", [nn.Linear, Conv1D])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[0], lambda x: x[0, 0], lambda x: x.transpose(0, 1)[::2]]
)
def test_installed_layers_compute_what_the_stock_ones_do(onednn, layer_class, view):
    layer = layer_class(12, 7) if layer_class is nn.Linear else layer_class(7, 12)
    inputs = torch.randn(3, 5, 12, requires_grad=True)
    stock = layer(view(inputs).contiguous())
    expected = with_gradients(stock, inputs, layer.weight, layer.bias)
    kernels.install(layer)
    found = with_gradients(layer(view(inputs)), inputs, layer.weight, layer.bias)
    assert "OneDnn" in found[0].grad_fn.name()
    torch.testing.assert_close(found, expected)
    kernels.uninstall(layer)
    assert "forward" not in vars(layer)


def test_installed_layers_allow_what_the_stock_ones_do(onednn):
    network, inputs = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True)), torch.randn(2, 3, 4)

    def results():
        by_transform = torch.func.grad(lambda x: network(x).sum())(inputs)
        traced = torch.jit.trace(network, inputs)(inputs)
        return with_gradients(network(inputs), network[0].weight), by_transform, traced

    expected = results()
    kernels.install(network)
    torch.testing.assert_close(results(), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1)])
def test_products_are_added_in_float32(onednn, monkeypatch, dtype, tolerance):
    monkeypatch.setattr(kernels, "_MIN_MULTIPLICATIONS", 4 * 6 * 4)  # More than the short parts.
    left, right, total = torch.randn(13, 6), torch.randn(13, 4), None
    for part in (slice(4), slice(4, 6), slice(6, 13)):
        total = kernels.add_product(total, left[part].to(dtype), right[part].to(dtype))
    torch.testing.assert_close(total, left.T @ right, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "layer_class", [nn.Linear, lambda inputs, outputs: Conv1D(outputs, inputs)]
)
@pytest.mark.parametrize(
    ("shift", "threads", "skipping"), [(-2, 1, 4), (-99, 1, 4), (0, 1, 0), (-2, 8, 0)]
)
def test_zeros_after_a_relu_are_skipped_where_that_pays(
    onednn, monkeypatch, layer_class, shift, threads, skipping
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(sparse, "product", mock.Mock(wraps=sparse.product))
    network = nn.Sequential(layer_class(256, 300), nn.ReLU(), layer_class(300, 256))
    for weight in network.parameters():  # Sums of these are exact, so no sign is in doubt.
        weight.data = (torch.randn_like(weight) * 4).round() / 64
    network[0].bias.data += shift
    inputs = torch.randn(2, 70, 256).round()
    inputs[:, [0, 30, -1]] = 0  # These tokens leave whole rows of zeros.
    leaves = inputs.requires_grad_(), *network.parameters()
    expected = with_gradients(network(inputs), *leaves)
    kernels.install(network)
    torch.testing.assert_close(
        with_gradients(network(inputs), *leaves), expected, atol=1e-4, rtol=1e-5
    )
    assert sparse.product.call_count == skipping
    assert all(leaf.untyped_storage().resizable() for leaf in leaves)  # FSDP frees weights so.


def test_skipping_zeros_keeps_a_nan(onednn):
    inputs = torch.zeros(128, 4)
    inputs[1, 2] = torch.nan
    output = kernels.linear(inputs, torch.ones(256 * torch.get_num_threads(), 4))
    assert output.isnan().all(dim=1).nonzero().tolist() == [[1]]


def test_a_matrix_that_only_seems_sparse_in_its_sample_is_multiplied_whole():
    matrix = torch.ones(256, 9)
    matrix[:, 0] = 0
    assert sparse.nonzero_places(matrix, 2**20) is None
    assert len(sparse.nonzero_places(matrix.tril(-250), 2**20)) == 15


@pytest.mark.parametrize("shape", [(1, 5), (5, 1), (3, 7), (131, 67), (0, 4)])
def test_a_transposed_matrix_is_copied_exactly(shape):
    for matrix in (torch.randn(shape).T, torch.randn(shape)[1:].T, torch.randn(shape)[:, ::2].T):
        found = kernels.contiguous(matrix)
        assert found.is_contiguous() and torch.equal(found, matrix)


@pytest.mark.parametrize("layer_class", [nn.Linear, Conv1D])
@torch.no_grad()
def test_fixed_weights_are_copied_once_within_a_budget_and_never_go_stale(
    onednn, monkeypatch, layer_class
):
    monkeypatch.setattr(fixed_weights, "_MAX_BYTES", 3 * 2**17)  # Room for one of the two.
    network = nn.Sequential(layer_class(256, 256), layer_class(256, 256))
    stock = copy.deepcopy(network)
    kernels.install(network)
    reorder = mock.Mock(wraps=torch.ops.mkldnn._reorder_linear_weight)
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", reorder)
    for blocks in (1, 2):
        with fixed_weights.fixed_weights():
            for rows in (3, 40, 1, 0, 300):
                inputs = torch.randn(rows, 2, 256)[:, -1:]
                torch.testing.assert_close(network(inputs), stock(inputs))
            with torch.enable_grad():
                assert "OneDnn" in network[0](inputs).grad_fn.name()
        assert reorder.call_count == blocks
        for weight in (*network.parameters(), *stock.parameters()):
            weight.data.neg_().add_(0.01)
        torch.testing.assert_close(network(inputs), stock(inputs))


@pytest.mark.parametrize("name", sorted(kernels._RMS_NORMS))
def test_rms_norms_compute_what_transformers_own_do(name, monkeypatch):
    monkeypatch.setattr(kernels, "_MIN_NORM_ELEMENTS", 1)
    torch.manual_seed(0)
    kind = name.removesuffix("LayerNorm").removesuffix("RMSNorm").lower()
    layer = getattr(import_module(f"transformers.models.{kind}.modeling_{kind}"), name)(12, 0.01)
    nn.init.normal_(layer.weight)
    inputs = torch.randn(5, 2, 12).transpose(0, 1) * torch.tensor([0, 0.1, 1, 9, 1e4])[:, None]
    inputs.requires_grad_()

    def results():
        with torch.autocast("cpu"):
            mixed = with_gradients(layer(inputs), inputs, layer.weight)
        return mixed, with_second_gradients(layer(inputs), inputs, layer.weight)

    expected = results()
    kernels.install(layer)
    assert "RmsNorm" in layer(inputs).grad_fn.name()
    torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-4)
    kernels.uninstall(layer)
    assert "forward" not in vars(layer)


def test_torch_multiplies_under_autocast_and_with_onednn_off(onednn, monkeypatch):
    inputs, weight = torch.randn(4, 8), torch.randn(3, 8, requires_grad=True)
    with torch.autocast("cpu"):
        assert kernels.linear(inputs, weight).dtype == torch.bfloat16
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert "OneDnn" not in kernels.linear(inputs, weight).grad_fn.name()


@pytest.mark.parametrize(
    "remove",
    [
        lambda patch: patch.delattr(torch._C, "_are_functorch_transforms_active"),
        lambda patch: patch.setattr(torch.ops, "mkldnn", object()),
    ],
)
def test_a_torch_without_a_private_name_multiplies_by_itself(onednn, monkeypatch, remove):
    inputs, weight = torch.randn(4, 8), torch.randn(3, 8, requires_grad=True)
    remove(monkeypatch)
    found = kernels.linear(inputs, weight)
    assert "OneDnn" not in found.grad_fn.name()
    assert torch.equal(found, F.linear(inputs, weight))


@pytest.mark.parametrize("share", [0.001, 0.1, 0.5])
def test_dropout_drops_its_share_independently_and_rescales(share):
    torch.manual_seed(0)
    inputs = (torch.rand(1001, 999) + 1).requires_grad_()
    output = kernels.dropout(inputs, share)
    dropped, again = output == 0, kernels.dropout(inputs, share) == 0
    neighbours = dropped[:, 1:] & dropped[:, :-1]
    for events, chance in ((dropped, share), (neighbours, share**2), (dropped & again, share**2)):
        assert events.float().mean() == pytest.approx(chance, abs=5 * (chance / 1e6) ** 0.5)
    plain = inputs * ~dropped / (1 - share)
    torch.testing.assert_close(with_gradients(output, inputs), with_gradients(plain, inputs))


def test_dropout_follows_torchs_seed_and_so_survives_recomputation():
    layer, inputs = nn.Dropout(0.3), torch.randn(100, 100, requires_grad=True)
    kernels.install(layer)
    torch.manual_seed(3)
    direct = with_gradients(layer(inputs), inputs)
    torch.manual_seed(3)
    recomputed = with_gradients(checkpoint(layer, inputs, use_reentrant=False), inputs)
    torch.testing.assert_close(recomputed, direct, atol=0, rtol=0)
    assert torch.equal(layer.eval()(inputs), inputs)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("extra", [None, "bias", "window"])
def test_attention_with_dropout_equals_torchs_given_the_same_draws(causal, extra):
    torch.manual_seed(0)
    lengths = [5, 2, 7]  # Short enough for the stand-in to draw through torch's dropout.
    query, key, value = (torch.randn(14, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    allowed = torch.ones(1, 1, 7, 7, dtype=torch.bool).tril(0 if causal else 7)
    window = allowed.triu(-2) if extra == "window" else None
    bias = torch.randn(1, 4, 7, 7) if extra == "bias" else None
    scores = torch.where(allowed if window is None else window, 0.0, -torch.inf)
    scores = scores if bias is None else scores + bias
    layout = PackedLayout(lengths, query.device)

    torch.manual_seed(1)
    mask = PackedMask(layout, layout, window)
    found = packed_attention(query, key, value, mask, causal=causal, dropout=0.25, bias=bias)
    torch.manual_seed(1)
    examples = zip(
        *(x.transpose(0, 1)[None].split(lengths, 2) for x in (query, key, value)), strict=True
    )
    expected = [
        F.scaled_dot_product_attention(q, k, v, scores[..., :n, :n], 0.25, enable_gqa=True)
        for n, (q, k, v) in zip(lengths, examples, strict=True)
    ]
    torch.testing.assert_close(
        with_gradients(found, query, key, value),
        with_gradients(torch.cat(expected, 2)[0].transpose(0, 1), query, key, value),
    )


@pytest.mark.parametrize("bias_heads", [None, 1, 3])
def test_attention_to_another_row_equals_a_plain_loop_to_the_second_derivative(bias_heads):
    torch.manual_seed(0)
    lengths = [40, 1, 6], [50, 9, 1]  # The first example's mask is drawn in bulk.
    inputs = [
        torch.randn(*shape, requires_grad=True) for shape in ((47, 3, 8), (60, 3, 8), (60, 3, 4))
    ]
    bias = bias_heads and torch.randn(1, bias_heads, 40, 50, requires_grad=True)
    leaves = [*inputs, bias] if bias_heads else inputs
    mask = PackedMask(*(PackedLayout(side, torch.device("cpu")) for side in lengths))

    torch.manual_seed(1)
    found = packed_attention(*inputs, mask, causal=False, dropout=0.25, scale=0.3, bias=bias)
    torch.manual_seed(1)
    expected = []
    for q, k, v in zip(*map(torch.split, inputs, (*lengths, lengths[1])), strict=True):
        scores = 0.3 * torch.einsum("qhw,khw->hqk", q, k)
        scores = scores + bias[0, :, : len(q), : len(k)] if bias_heads else scores
        expected.append(torch.einsum("hqk,khw->qhw", kernels.dropout(scores.softmax(2), 0.25), v))
    torch.testing.assert_close(
        with_second_gradients(found, *leaves),
        with_second_gradients(torch.cat(expected), *leaves),
        atol=1e-4,
        rtol=1e-4,
    )


def test_attentions_gradients_keep_their_precision_in_a_backward_under_autocast():
    inputs = [torch.randn(9, 2, 8, requires_grad=True) for _ in range(3)]
    layout = PackedLayout([9], torch.device("cpu"))
    total = packed_attention(*inputs, PackedMask(layout, layout), causal=True, dropout=0.25).sum()
    expected = torch.autograd.grad(total, inputs, retain_graph=True)
    with torch.autocast("cpu"):
        torch.testing.assert_close(torch.autograd.grad(total, inputs), expected)


@pytest.mark.parametrize("autocast", [False, True])
def test_attention_with_dropout_keeps_torchs_draws_in_bf16(autocast):
    torch.manual_seed(0)
    inputs = [torch.randn(70, 2, 8).bfloat16().requires_grad_() for _ in range(3)]
    layout = PackedLayout([70], torch.device("cpu"))
    with torch.autocast("cpu", enabled=autocast):
        torch.manual_seed(1)
        found = packed_attention(*inputs, PackedMask(layout, layout), causal=True, dropout=0.25)
        torch.manual_seed(1)
        by_head = [x.transpose(0, 1)[None] for x in inputs]
        expected = F.scaled_dot_product_attention(*by_head, dropout_p=0.25, is_causal=True)
    torch.testing.assert_close(
        with_gradients(found, *inputs),
        with_gradients(expected[0].transpose(0, 1), *inputs),
        atol=0.01,
        rtol=0.02,
    )
