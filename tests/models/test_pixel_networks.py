"""The encoder-decoder and the classifier, against a padded network written out plainly."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from lightning.fabric.utilities import move_data_to_device
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from relit import RelitError
from relit.models.packing import attention
from relit.models.pixel import PatchBatch, PixelClassifier, PixelMAE, PixelMAEConfig
from relit.models.pixel.pixels import dice, squared_error, to_inputs, to_pixels
from relit.patches import standardize, to_uint8

HEADS = 2
TINY = {
    f"{part}{name}": value
    for part, width in (("", 24), ("decoder_", 16), ("text_", 32))
    for name, value in (
        ("hidden_size", width),
        ("num_hidden_layers", 2),
        ("num_attention_heads", HEADS),
        ("intermediate_size", 40),
    )
} | {
    "vocab_size": 30,
    "text_max_positions": 16,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def shaken(model):
    """Move biases and norms off 0 and 1, where a mistake with them would not show."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def tiny(**settings):
    torch.manual_seed(0)
    return shaken(PixelMAE(PixelMAEConfig(**TINY | settings)))


def examples(lengths=(41, 511, 5, 3, 20)):
    """The third's masks all miss its text, and the fourth is wholly masked and has no tokens."""
    rng = np.random.default_rng(0)
    patches = [torch.from_numpy(rng.integers(0, 256, (n, 768), dtype=np.uint8)) for n in lengths]
    masks = rng.random((5, 511)) < 0.2
    masks[2, :5], masks[3] = False, True
    return patches, masks, [rng.integers(0, 30, n) for n in (9, 16, 1, 0, 4)]


def pad(patches, length=511):
    pixels = torch.stack([F.pad(p / 255, (0, 0, 0, length - len(p)), value=1) for p in patches])
    return pixels, torch.arange(length) < torch.tensor([len(p) for p in patches])[:, None]


def plain_attention(q, k, v, allowed, scaled):
    q, k, v = (x.unflatten(-1, (HEADS, -1)) for x in (q, k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / (q.shape[-1] ** 0.5 if scaled else 1)
    weights = scores.masked_fill(~allowed, -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2)


def plain_positions(width):
    frequencies = 10000.0 ** -(np.arange(width // 4) / (width // 4))
    rows = [np.zeros(width)]
    for patch in range(511):
        y, x = patch // 23 * frequencies, patch % 23 * frequencies
        rows.append(np.concatenate([np.sin(x), np.cos(x), np.sin(y), np.cos(y)]))
    return torch.tensor(np.array(rows), dtype=torch.float32)


def plain_stack(stack, x, keys):
    for layer in stack.layers:
        a, h = layer.attention, layer.layernorm_before(x)
        allowed = keys[:, None, None]
        x = x + a.o_proj(plain_attention(a.q_proj(h), a.k_proj(h), a.v_proj(h), allowed, True))
        x = x + layer.mlp.fc2(F.gelu(layer.mlp.fc1(layer.layernorm_after(x))))
    return stack.norm(x)


def plain_encoder(encoder, pixels, visible):
    x = encoder.projection((pixels - 0.875) / 0.25)
    x = torch.cat([encoder.cls_token.expand(len(x), 1, -1), x], dim=1) + plain_positions(24)
    keys = F.pad(visible, (1, 0), value=True)
    return plain_stack(encoder.stack, encoder.embedding_norm(x), keys), keys


def plain_image_decoder(decoder, states, keys, attended):
    x = torch.where(keys[..., None], decoder.projection(states), decoder.mask_token)
    x = plain_stack(decoder.stack, x + plain_positions(16), F.pad(attended, (1, 0), value=True))
    return decoder.head(x)[:, 1:]


def plain_text_decoder(decoder, ids, states, keys):
    def attend(a, x, source, allowed):
        return a.output(plain_attention(a.query(x), a.key(source), a.value(source), allowed, False))

    length = ids.shape[1]
    x = decoder.embedding_norm(decoder.tokens(ids) + decoder.positions.weight[:length])
    for layer in decoder.layers:
        h = layer.self_norm(x)
        x = x + attend(layer.self_attention, h, h, torch.ones(length, length).tril().bool())
        x = x + attend(layer.cross_attention, layer.cross_norm(x), states, keys[:, None, None])
        h = layer.mlp_norm(x)
        x = x + layer.down(F.gelu(layer.gate(h)) * layer.up(h))
    return decoder.norm(x) @ decoder.tokens.weight.T


def plain_mae(model, patches, masks, tokens):
    """The mean losses, and the drawn prediction of every attended patch."""
    (pixels, attended), masks = pad(patches), torch.from_numpy(masks)
    states, keys = plain_encoder(model.encoder, pixels, attended & ~masks)
    predicted = plain_image_decoder(model.image_decoder, states, keys, attended)
    mean, deviation = pixels.mean(-1, keepdim=True), (pixels.var(-1, keepdim=True) + 1e-6).sqrt()
    if not model.config.norm_pix_loss:
        mean, deviation = 0, 1
    scored, drawn = attended & masks, (predicted * deviation + mean).clamp(0, 1)
    dices = []
    for guess, truth, chosen in zip(drawn, pixels, scored, strict=True):
        if chosen.any():
            p, t = (1 - x[chosen].reshape(-1, 3).mean(1) for x in (guess, truth))
            dices.append(1 - (2 * (p * t).sum() + 1) / ((p * p).sum() + (t * t).sum() + 1))
    labels = torch.tensor([[*text, *[-100] * (16 - len(text))] for text in tokens])
    ids = F.pad(labels[:, :-1].clamp(min=0), (1, 0), value=model.config.bos_token_id)
    logits = plain_text_decoder(model.text_decoder, ids, states, keys)
    return {
        "mae_loss": F.mse_loss(predicted[scored], ((pixels - mean) / deviation)[scored]),
        "dice_loss": torch.stack(dices).mean(),
        "text_loss": F.cross_entropy(logits.transpose(1, 2), labels),
    }, drawn[attended]


def assert_same_losses_and_gradients(model, losses, expected):
    assert losses.keys() == expected.keys()
    for name, (total, size) in losses.items():
        torch.testing.assert_close(total / size, expected[name], atol=1e-5, rtol=1e-5)
        ours, theirs = (
            torch.autograd.grad(
                loss, list(model.parameters()), retain_graph=True, materialize_grads=True
            )
            for loss in (total / size, expected[name])
        )
        largest = max(gradient.abs().max().item() for gradient in theirs)
        torch.testing.assert_close(ours, theirs, atol=1e-5 * largest, rtol=1e-4)


@pytest.fixture(params=["cpu", "accelerator"])
def attention_path(request, monkeypatch):
    monkeypatch.setattr(attention, "_loops_cheaply", lambda device: request.param == "cpu")


@pytest.mark.parametrize("settings", [{}, {"embedding_layer_norm": True, "norm_pix_loss": False}])
def test_losses_gradients_and_pictures_equal_the_padded_network(attention_path, settings):
    model, data = tiny(**settings), examples()
    batch = PatchBatch.collate(*data)
    expected, drawn = plain_mae(model, *data)
    assert_same_losses_and_gradients(model, model(batch), expected)
    assert (model.reconstruct(batch) - 255 * drawn).abs().max() < 0.501


def test_sums_and_counts_add_up_over_micro_batches():
    model, data = tiny(), examples()
    whole = model(PatchBatch.collate(*data))
    singles = [PatchBatch.collate(*(part[i : i + 1] for part in data)) for i in range(5)]
    parts = [model(single) for single in singles]
    for name, (total, size) in whole.items():
        torch.testing.assert_close(sum(part[name].total for part in parts), total)
        assert sum(model.config.counts(single)[name] for single in singles) == size


@pytest.mark.parametrize("missing", [None, "image_decoder", "text_decoder"])
def test_nothing_to_score_gives_zeros_that_reach_every_parameter(missing):
    model = tiny(**{missing: False} if missing else {})
    losses = model(PatchBatch.collate(examples()[0]))
    assert len(losses) == {None: 3, "image_decoder": 1, "text_decoder": 2}[missing]
    assert all(total == 0 and size == 0 for total, size in losses.values())
    sum(total for total, _ in losses.values()).backward()
    assert all(p.grad is not None and not p.grad.any() for p in model.parameters())


def test_activation_checkpointing_keeps_the_gradients():
    model, data = tiny(), examples((41, 9, 5, 3, 20))
    expected, _ = plain_mae(model, *data)
    model.gradient_checkpointing_enable()
    assert_same_losses_and_gradients(model, model(PatchBatch.collate(*data)), expected)


def test_a_short_example_costs_the_same_beside_a_long_one():
    model, data = tiny(), examples()

    def work(chosen):
        with FlopCounterMode(display=False) as counter:
            model(PatchBatch.collate(*(part[chosen] for part in data)))
        return counter.get_total_flops()

    short, long = work(slice(0, 1)), work(slice(1, 2))
    assert work(slice(0, 2)) == short + long
    assert short < long / 5


@pytest.fixture
def meta(monkeypatch):
    """A device whose tensors have no values, so that any read raises. Autocast does not know it."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *device: False)
    return torch.device("meta")


def test_training_reads_nothing_back_from_the_device(meta):
    model = tiny().to(meta)
    losses = model(move_data_to_device(PatchBatch.collate(*examples()), meta))
    sum(total for total, _ in losses.values()).backward()
    assert all(p.grad.is_meta for p in model.parameters())


@pytest.mark.parametrize("mixed", [True, False])
def test_bfloat16_gives_float32_losses(mixed):
    model, batch = tiny(), PatchBatch.collate(*examples((41, 9, 5, 3, 20)))
    expected = model(batch)
    with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        losses = (model if mixed else model.bfloat16())(batch)
        assert len(model.generate(batch, 3)) == 5
    for name, (total, _) in losses.items():
        torch.testing.assert_close(total, expected[name].total, rtol=0.02, atol=0)


def test_cached_generation_equals_rerunning_the_padded_decoder():
    model, patches = tiny().eval(), examples((41, 9, 5, 3, 20))[0]
    states, keys = plain_encoder(model.encoder, *pad(patches))
    ids = torch.zeros(5, 1, dtype=torch.long)
    for _ in range(12):
        logits = plain_text_decoder(model.text_decoder, ids, states, keys)
        ids = torch.cat([ids, logits[:, -1:].argmax(-1)], dim=1)
    texts, uneven = ids[:, 1:].tolist(), False
    for eos in range(30):
        model.config.eos_token_id = eos
        expected = [text[: text.index(eos) + 1] if eos in text else text for text in texts]
        assert model.generate(PatchBatch.collate(patches), 12) == expected
        uneven |= len({len(text) for text in expected}) > 1
    assert uneven


@pytest.mark.parametrize("norm_pix_loss", [True, False])
@pytest.mark.parametrize("normalize_targets", [True, False])
def test_a_perfect_prediction_is_drawn_as_the_input(norm_pix_loss, normalize_targets):
    config = PixelMAEConfig(
        norm_pix_loss=norm_pix_loss, normalize_targets=normalize_targets, image_mean=[0.1, 0.5, 0.9]
    )
    patches = examples()[0][0]
    patches[0], patches[1] = 255, 0
    perfect = to_inputs(config, patches) if normalize_targets else patches / 255
    perfect = standardize(perfect) if norm_pix_loss else perfect
    assert torch.equal(to_uint8(to_pixels(config, perfect, patches)), patches)
    assert squared_error(config, perfect, patches) == 0
    assert dice(config, perfect, patches, np.array([1, 40])).abs() < 1e-6


@pytest.mark.parametrize(("pooling", "labels"), [("cls", ["de", "en", "fr"]), ("mean", None)])
def test_the_classifier_equals_the_padded_network(pooling, labels):
    source, patches = tiny(), examples()[0]
    model = PixelClassifier.from_encoder(source, labels, pooling)
    torch.testing.assert_close(model.encoder.state_dict(), source.encoder.state_dict())
    states, keys = plain_encoder(model.encoder, *pad(patches))
    mean = (states * keys[..., None]).sum(1) / keys.sum(1, keepdim=True)
    logits = model.head[4](model.head[1](states[:, 0] if pooling == "cls" else mean).tanh())
    truth = torch.tensor([0, 2, 1, 1, 0])
    expected = F.cross_entropy(logits, truth) if labels else (logits[:, 0] - truth).square().mean()
    loss = model.loss(model(PatchBatch.collate(patches)), truth)
    assert_same_losses_and_gradients(model, {"loss": loss}, {"loss": expected})


def rebuilt(model, auto_class, directory):
    """The network from its export, and from its config and weights as a checkpoint keeps them."""
    model.save_pretrained(directory)
    # Copied out of the mapped file, as products round by the alignment of their operands.
    yield deepcopy(auto_class.from_pretrained(directory))
    for settings in (model.config.to_dict(), json.loads(model.config.to_json_string())):
        fresh = auto_class.from_config(AutoConfig.for_model(**settings))
        fresh.load_state_dict(model.state_dict())
        yield fresh


def test_saved_networks_come_back_identical(tmp_path):
    rendering = {"font_size": 10, "fonts": ["9f2c"]}
    model = tiny(rendering=rendering, image_mean=[0.1, 0.2, 0.3], hidden_dropout_prob=0.2).eval()
    batch = PatchBatch.collate(*examples((41, 9, 5, 3, 20)))
    for copy in rebuilt(model, AutoModel, tmp_path / "mae"):
        assert copy.eval()(batch) == model(batch)
        assert copy.config.rendering == rendering
        assert copy.get_input_embeddings().weight.shape == (24, 768)
    writer = PixelMAE.from_pretrained(tmp_path / "mae", image_decoder=False)
    assert writer(batch) == {"text_loss": model(batch)["text_loss"]}

    for labels in (["de", "en"], None):
        classifier = PixelClassifier.from_encoder(model, labels, "mean").eval()
        for copy in rebuilt(classifier, AutoModelForSequenceClassification, tmp_path / "head"):
            assert torch.equal(copy.eval()(batch), classifier(batch))
            assert list(copy.config.id2label.values()) == (labels or ["score"])


def test_the_defaults_are_the_papers_sizes():
    with torch.device("meta"):
        model = PixelMAE(PixelMAEConfig())

    def size(layers):
        return sum(p.numel() for p in layers.parameters() if p.ndim == 2)

    assert model.config.num_patches == 511
    assert size(model.encoder.stack) == 12 * (4 * 768**2 + 2 * 768 * 3072)
    assert size(model.image_decoder.stack) == 8 * (4 * 512**2 + 2 * 512 * 2048)
    assert size(model.text_decoder) == 12 * (8 * 768**2 + 3 * 768 * 3072) + (50265 + 2048) * 768


def test_unscaled_attention_scores_start_near_unit_variance():
    torch.manual_seed(0)
    config = PixelMAEConfig(**TINY | {"text_hidden_size": 128, "hidden_size": 128})
    layer, x = PixelMAE(config).text_decoder.layers[0], torch.randn(200, 128)
    for part in (layer.self_attention, layer.cross_attention):
        assert 0.8 < (part.query(x)[:, :64] @ part.key(x)[:, :64].T).std() < 1.25


BLACK = torch.zeros(4, 768, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PatchBatch.collate([BLACK.float()]), "uint8"),
        (lambda: PatchBatch.collate([BLACK], [np.ones(3)]), "3 entries for 4"),
        (lambda: PatchBatch.collate([BLACK], tokens=[[1], [2]]), "2 entries for 1"),
        (lambda: tiny()(PatchBatch.collate([BLACK[:, :256]])), "channels"),
        (lambda: tiny(image_width=48)(PatchBatch.collate([BLACK])), "up to 3"),
        (lambda: tiny()(PatchBatch.collate([BLACK], tokens=[[30]])), "token id 30"),
        (lambda: tiny()(PatchBatch.collate([BLACK], tokens=[[1] * 17])), "room for 16"),
        (lambda: tiny().generate(PatchBatch.collate([BLACK]), 17), "16 positions"),
        (lambda: tiny(text_decoder=False, image_decoder=False), "nothing to learn"),
        (lambda: tiny(image_width=100), "multiples"),
        (lambda: tiny(bos_token_id=None), "bos_token_id"),
        (lambda: PixelClassifier.from_encoder(tiny(), ["en"]), "two or more"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(RelitError, match=message):
        call()
