"""The autoregressive network, against transformers' own decoder on whole padded sequences."""

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from relit import RelitError
from relit.models.pixel import PatchBatch, PixelLM, PixelLMConfig
from relit.models.pixel.lm import LLAMA_TYPES
from tests.models.test_pixel_networks import (
    assert_same_losses_and_gradients,
    attention_path,  # noqa: F401
    examples,
    meta,  # noqa: F401
    pad,
    rebuilt,
    shaken,
)

BOS, NEWLINE, OPEN, CLOSE, SLOT = 1, 13, 30, 31, 32
TEXT = {
    "model_type": "llama",
    "hidden_size": 32,
    "head_dim": 8,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 33,
    "bos_token_id": BOS,
    "eos_token_id": 2,
    "pad_token_id": None,
}
NO_IMAGE = torch.zeros(0, 768, dtype=torch.uint8)


def tiny(text=None, **settings):
    torch.manual_seed(0)
    return shaken(PixelLM(PixelLMConfig(text_config=TEXT | (text or {}), **settings)))


def plain_lm(model, patches, tokens, unscored):
    """The mean losses, and each attended patch's standardised prediction."""
    rows, columns = model.config.grid
    pixels, attended = pad(patches, rows * columns)
    image = [OPEN, *([SLOT] * columns + [NEWLINE]) * rows, CLOSE]
    model.language_model.config._attn_implementation = "eager"
    predicted, targets, logits, labels = [], [], [], []
    for i, text in enumerate(tokens):
        ids = torch.tensor([BOS, *(image if attended[i].any() else []), *text])
        embedded = model.language_model.get_input_embeddings()(ids)
        visible = torch.ones_like(ids, dtype=torch.bool)
        if attended[i].any():
            embedded[ids == SLOT] = model.projection((pixels[i] - 0.875) / 0.25)
            visible[ids == SLOT] = attended[i]
        output = model.language_model(
            inputs_embeds=embedded[None], attention_mask=visible[None], output_hidden_states=True
        )
        predicted.append(
            model.pixel_head(output.hidden_states[-1][0, :-1][(visible & (ids == SLOT))[1:]])
        )
        true = pixels[i][attended[i]]
        centred = true - true.mean(-1, keepdim=True)
        targets.append(centred / (centred.square().sum(-1, keepdim=True) / 767 + 1e-6).sqrt())
        label = ids.masked_fill(ids >= OPEN, -100)
        label[len(ids) - len(text) :][: unscored[i]] = -100
        logits.append(output.logits[0, :-1])
        labels.append(label[1:])
    return {
        "pixel_loss": F.mse_loss(torch.cat(predicted), torch.cat(targets)),
        "text_loss": F.cross_entropy(torch.cat(logits), torch.cat(labels)),
    }, torch.cat(predicted)


@pytest.mark.usefixtures("attention_path")
@pytest.mark.parametrize(
    ("size", "lengths"), [((16, 8192), (41, 512, 0, 1, 511)), ((48, 64), (12, 4, 0, 5, 2))]
)
def test_losses_gradients_and_pictures_equal_the_padded_decoder(size, lengths):
    model = tiny(image_height=size[0], image_width=size[1])
    patches, _, tokens = examples(lengths)
    unscored = [0, 3, 0, 0, 9]
    batch = PatchBatch.collate(patches, tokens=tokens, unscored=unscored)
    expected, predicted = plain_lm(model, patches, tokens, unscored)
    assert_same_losses_and_gradients(model, model(batch), expected)
    true = batch.patches / 255
    drawn = predicted * (true.var(-1, keepdim=True) + 1e-6).sqrt() + true.mean(-1, keepdim=True)
    assert (model.reconstruct(batch) - 255 * drawn.clamp(0, 1)).abs().max() < 0.501


@pytest.mark.parametrize("model_type", LLAMA_TYPES)
def test_every_accepted_model_type_equals_its_padded_decoder(model_type):
    model = tiny({"model_type": model_type}, image_width=128)
    patches, _, tokens = examples((8, 3, 0, 1, 7))
    expected, _ = plain_lm(model, patches, tokens, [0] * 5)
    losses = model(PatchBatch.collate(patches, tokens=tokens))
    assert_same_losses_and_gradients(model, losses, expected)


def test_only_attended_patches_and_the_newlines_predictor_are_computed():
    model, rows = tiny(), []
    model.language_model.model.norm.register_forward_hook(lambda _, x, y: rows.append(y.shape[1]))
    losses = model(PatchBatch.collate(examples()[0][:1], tokens=[[5] * 252]))
    assert model.config.image_positions + 252 == 768
    assert rows == [768 - (512 - 41) + 1]
    assert (losses["pixel_loss"].size, losses["text_loss"].size) == (41, 253)


def test_text_alone_leaves_a_zero_pixel_loss_that_reaches_every_parameter():
    model = tiny()
    losses = model(PatchBatch.collate([NO_IMAGE] * 2, tokens=[[4, 5, 6], [7]], unscored=[2, 2]))
    assert losses["pixel_loss"] == (0, 0)
    assert losses["text_loss"].size == 1
    sum(total for total, _ in losses.values()).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.usefixtures("meta")
def test_training_reads_nothing_back_from_the_device():
    model, (patches, _, tokens) = tiny().to("meta"), examples()
    losses = model(PatchBatch.collate(patches, tokens=tokens).to("meta"))
    sum(total for total, _ in losses.values()).backward()
    assert all(p.grad.is_meta for p in model.parameters())


def test_autocast_gives_float32_losses():
    model, (patches, _, tokens) = tiny(), examples((8, 3, 0, 1, 7))
    batch = PatchBatch.collate(patches, tokens=tokens)
    with torch.autocast("cpu", torch.bfloat16):
        losses = model(batch)
    torch.testing.assert_close(losses, model(batch), rtol=0.02, atol=0)


@pytest.mark.parametrize("tied", [True, False])
def test_a_continued_model_keeps_its_weights_and_comes_back_identical(tmp_path, tied):
    config = AutoConfig.for_model(**TEXT | {"vocab_size": 30, "tie_word_embeddings": tied})
    source = shaken(AutoModelForCausalLM.from_config(config))
    source.save_pretrained(tmp_path / "source")
    model = PixelLM.from_language_model(tmp_path / "source", rendering={"font_size": 10})
    assert all(module.training for module in model.modules())
    for name, weight in source.state_dict().items():
        assert torch.equal(model.language_model.state_dict()[name][: len(weight)], weight)
    patches, _, tokens = examples((8, 3, 0, 1, 7))
    batch = PatchBatch.collate(patches, tokens=tokens)
    expected = model(batch)
    for copy in (model, *rebuilt(model, AutoModel, tmp_path / "export")):
        assert copy(batch) == expected
        assert copy.get_input_embeddings() is copy.projection
        inner = copy.language_model
        assert (inner.lm_head.weight is inner.model.embed_tokens.weight) == tied


def test_the_default_is_the_papers_380m_model():
    with torch.device("meta"):
        model = PixelLM(PixelLMConfig())
    layer = 4 * 1024**2 + 3 * 1024 * 2816 + 2 * 1024
    assert model.language_model.num_parameters() == 24 * layer + 2 * 32003 * 1024 + 1024


def test_what_would_go_silently_wrong_is_refused():
    with pytest.raises(RelitError, match="gemma2 model cannot"):
        tiny({"model_type": "gemma2"})
    batch = PatchBatch.collate(examples()[0][:1], tokens=[[3] * 5])
    with pytest.raises(RelitError, match="room for 4"):
        tiny({"model_type": "mistral", "sliding_window": 520})(batch)
    with pytest.raises(RelitError, match="token id 30"):
        tiny()(PatchBatch.collate([NO_IMAGE], tokens=[[OPEN]]))


@pytest.mark.slow
@torch.no_grad()
def test_smollm2_keeps_its_loss_on_text():
    name = "HuggingFaceTB/SmolLM2-135M"
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = tokenizer.encode("The quick brown fox jumps over the lazy dog, and then it sleeps.")
    ids = torch.tensor([[tokenizer.bos_token_id, *text]])
    expected = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids, labels=ids).loss
    model = PixelLM.from_language_model(name, newline_token_id=tokenizer.encode("\n")[0])
    total, size = model(PatchBatch.collate([NO_IMAGE], tokens=[text]))["text_loss"]
    # Three tokens of mean logit take at most 3 / 49152 of the probability.
    torch.testing.assert_close(total / size, expected, atol=1e-4, rtol=0)
