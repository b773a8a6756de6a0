import pickle
import socket
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    GPT2LMHeadModel,
)

from relit import RelitError
from relit.models.packing import attention, token_losses
from relit.models.packing.decoders import UnpaddedDecoder, UnpaddedEncoderDecoder

SOURCE_LENGTHS = [9, 30, 1, 22, 9]
# The same total as the sources, so that no size tells the two rows apart.
TARGET_LENGTHS = [25, 2, 13, 1, 30]
FIRST_SCORED = [0, 1, 13, 0, 7]

T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
BART = {
    "d_model": 16,
    "max_position_embeddings": 32,
    "init_std": 0.2,
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in [("layers", 2), ("attention_heads", 2), ("ffn_dim", 32)]
    },
}
GPT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {**GPT, "intermediate_size": 32, "num_key_value_heads": 2, "initializer_range": 0.2}
GEMMA = {**LLAMA, "head_dim": 4, "sliding_window": 12, "final_logit_softcapping": 2.0}
MODELS = {
    "t5": ("packed", T5),
    "mt5": ("packed", T5),
    "umt5": ("sorted", T5),
    "bart": ("packed", BART),
    "mbart": ("packed", BART),
    "marian": ("packed", {**BART, "decoder_vocab_size": 50}),
    "m2m_100": ("sorted", BART),
    "gpt2": ("packed", {**GPT, "n_positions": 32, "initializer_range": 0.2}),
    "llama": ("packed", LLAMA),
    "mistral": ("packed", {**LLAMA, "sliding_window": 12}),
    "cohere": ("packed", LLAMA),
    "granite": ("packed", {**LLAMA, "logits_scaling": 4.0}),
    "gemma3_text": ("packed", {**GEMMA, "layer_types": ["sliding_attention", "full_attention"]}),
    "gemma2": ("sorted", {**GEMMA, "attn_implementation": "eager"}),
    "bloom": ("sorted", GPT),
    "mamba": ("sorted", {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}),
}
MAIN = ["t5", "bart", "gpt2", "llama"]


def tiny(kind, **settings):
    torch.manual_seed(0)
    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 2}
    config = AutoConfig.for_model(kind, vocab_size=50, **ids, **MODELS[kind][1], **settings)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model = auto.from_config(config).eval()
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    return model


def padded(lengths):
    ids = torch.randint(3, 50, (5, 31), generator=torch.Generator().manual_seed(lengths[0]))
    mask = torch.arange(31) < torch.tensor(lengths)[:, None]
    return ids.masked_fill(~mask, 1), mask


SOURCE, SOURCE_MASK = padded(SOURCE_LENGTHS)
TARGET, TARGET_MASK = padded(TARGET_LENGTHS)


def is_seq2seq(model):
    return hasattr(model, "config") and model.config.is_encoder_decoder


def unpadded(model, **options):
    return (UnpaddedEncoderDecoder if is_seq2seq(model) else UnpaddedDecoder)(model, **options)


def run(runner):
    if is_seq2seq(runner.model):
        return runner(SOURCE, SOURCE_LENGTHS, TARGET, TARGET_LENGTHS)
    return runner(TARGET, TARGET_LENGTHS, FIRST_SCORED)


def stock(model):
    """Logits and targets at the scored positions of one padded call."""
    if is_seq2seq(model):
        labels = TARGET.masked_fill(~TARGET_MASK, -100)
        logits = model(SOURCE, attention_mask=SOURCE_MASK.long(), labels=labels).logits
        return logits[TARGET_MASK].float(), TARGET[TARGET_MASK]
    scored = (TARGET_MASK & (torch.arange(31) >= torch.tensor(FIRST_SCORED)[:, None]))[:, 1:]
    logits = model(TARGET, attention_mask=TARGET_MASK.long()).logits
    return logits[:, :-1][scored].float(), TARGET[:, 1:][scored]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_exact(runner, smoothing=0.1):
    model, scored = runner.model, run(runner)
    logits, targets = stock(model)
    assert torch.equal(scored.targets, targets)
    actual = scored.loss(smoothing) / sum(scored.counts)
    expected = cross_entropy(logits, targets, label_smoothing=smoothing)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(
        gradients(model, actual), gradients(model, expected), atol=1e-5, rtol=1e-5
    )


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(token_losses, "_CPU_CHUNK_LOGITS", 0)
    monkeypatch.setattr(token_losses, "_MIN_CHUNK_TOKENS", 16)


@pytest.fixture(params=["loop", "as on a GPU"])
def either_path(request, monkeypatch):
    monkeypatch.setattr(attention, "_loops_cheaply", lambda _: request.param == "loop")


@pytest.mark.parametrize("kind", MODELS)
def test_equals_padded_transformers(kind, either_path, caplog):
    runner = unpadded(tiny(kind))
    assert_exact(runner)
    assert runner.strategy == MODELS[kind][0]
    assert runner.head is not None
    assert sum(r.name == "relit" for r in caplog.records) == (runner.strategy != "packed")


def test_umt5_is_told_why_it_cannot_pack(caplog):
    run(unpadded(tiny("umt5")))
    assert "(each of its layers builds a position bias for the whole row)" in caplog.text


@pytest.mark.parametrize("kind", MAIN)
def test_packing_off_and_pickled(kind):
    runner = unpadded(tiny(kind), packing=False)
    run(runner)
    assert runner.strategy == "sorted"
    assert_exact(pickle.loads(pickle.dumps(runner)), smoothing=0.0)


@pytest.mark.parametrize("kind", MAIN)
def test_first_call_in_inference_mode_leaves_the_model_stock(kind):
    model = tiny(kind)
    settings = {"max_new_tokens": 4, "attention_mask": SOURCE_MASK[:1, :9].long()}
    before = model.generate(SOURCE[:1, :9], **settings), stock(model)
    runner, state = unpadded(model), torch.get_rng_state()
    with torch.inference_mode():
        run(runner).scores()
    assert torch.is_grad_enabled() and torch.equal(state, torch.get_rng_state())
    after = model.generate(SOURCE[:1, :9], **settings), stock(model)
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert_exact(runner)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", MAIN)
def test_gradient_checkpointing_with_dropout(kind, reentrant, either_path):
    model = tiny(kind).train()
    runner = unpadded(model)
    torch.manual_seed(0)
    expected = gradients(model, run(runner).loss())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(0)
    torch.testing.assert_close(gradients(model, run(runner).loss()), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 0.04), (torch.float16, 0.005)])
@pytest.mark.parametrize("kind", MAIN)
def test_autocast_with_loss_scaling(kind, dtype, error):
    model = tiny(kind)
    expected = gradients(model, cross_entropy(*stock(model), reduction="sum"))
    with torch.autocast("cpu", dtype):
        scored = run(unpadded(model))
        scored.scores()  # must not leave a cast of the weights that has no gradient
        loss = scored.loss()
    assert loss.dtype == torch.float32
    actual = gradients(model, loss * 16)
    assert actual.keys() == expected.keys()
    actual, expected = (torch.cat([g.flatten() for g in x.values()]) for x in (actual, expected))
    assert (actual / 16 - expected).norm() < error * expected.norm()


@pytest.mark.parametrize("kind", MAIN)
def test_bf16_weights_still_pack(kind):
    model = tiny(kind).bfloat16()
    runner = unpadded(model)
    loss = run(runner).loss()
    assert runner.strategy == "packed" and runner.head is not None
    expected = cross_entropy(*stock(model), reduction="sum")
    assert loss.item() == pytest.approx(expected.item(), rel=0.01)
    assert {grad.dtype for grad in gradients(model, loss).values()} == {torch.bfloat16}


@pytest.mark.parametrize("frozen", ["head", "body"])
def test_frozen_parts_and_a_head_with_a_bias(frozen):
    model = tiny("llama", tie_word_embeddings=False)
    model.lm_head = nn.Linear(16, 50)
    (model.lm_head if frozen == "head" else model.model).requires_grad_(False)
    assert_exact(unpadded(model))


class Capped(GPT2LMHeadModel):
    def forward(self, *args, **kwargs):
        result = super().forward(*args, **kwargs)
        return {"logits": result.logits.clamp(max=30)}


class Biased(GPT2LMHeadModel):
    def __init__(self, config):
        super().__init__(config)
        self.offset = nn.Parameter(torch.zeros(50))

    def forward(self, *args, **kwargs):
        return {"logits": super().forward(*args, **kwargs).logits + self.offset}


class Bigram(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.table = nn.Embedding(50, 50)

    def forward(self, input_ids, attention_mask):
        return {"logits": self.table(input_ids)}


@pytest.mark.parametrize("unusual", [Capped, Biased, Bigram])
def test_unknown_heads_keep_the_models_own_logits(unusual, caplog):
    model = unusual(tiny("gpt2").config).eval()
    model.register_forward_hook(lambda _, __, result: SimpleNamespace(**result))
    runner = unpadded(model)
    assert_exact(runner)
    assert runner.head is None
    assert "logits are held whole" in caplog.text


def test_encoder_decoder_must_say_how_targets_start():
    with pytest.raises(RelitError, match="decoder_start_token_id"):
        UnpaddedEncoderDecoder(Bigram(None))(SOURCE, SOURCE_LENGTHS, TARGET, TARGET_LENGTHS)


@pytest.mark.parametrize("kind", ["bart", "gpt2", "gemma3_text"])
def test_scores_equal_a_sort_of_the_stock_logits(kind):
    model = tiny(kind)
    scored = run(unpadded(model))
    assert scored.counts == (TARGET_LENGTHS if kind == "bart" else [24, 1, 0, 0, 23])
    nll, loss, rank = scored.scores(0.1)
    logits, targets = stock(model)
    torch.testing.assert_close(nll, cross_entropy(logits, targets, reduction="none"))
    smoothed = cross_entropy(logits, targets, reduction="none", label_smoothing=0.1)
    torch.testing.assert_close(loss, smoothed)
    with torch.no_grad():
        torch.testing.assert_close(scored.loss(0.1), smoothed.sum())
    order = logits.argsort(descending=True, stable=True)
    assert torch.equal(rank, (order == targets[:, None]).nonzero()[:, 1] + 1)


@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text"])
def test_logits_are_never_whole(kind):
    runner = unpadded(tiny(kind))
    run(runner)
    with torch.profiler.profile(record_shapes=True) as profile:
        scored = run(runner)
        scored.loss().backward()
        scored.scores()
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    sizes = [torch.Size(shape).numel() for shape in shapes if 50 in shape]
    assert max(sizes) == 16 * 50 < sum(scored.counts) * 50


@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text"])
def test_nothing_to_score_gives_every_weight_a_zero_gradient(kind):
    model = tiny(kind, tie_word_embeddings=False)
    scored = UnpaddedDecoder(model)(TARGET[:1], [1])
    grads = gradients(model, scored.loss(0.1))
    assert scored.loss(0.1) == 0 and scored.scores().rank.shape == (0,)
    assert len(grads) == len(list(model.parameters()))
    assert not any(grad.any() for grad in grads.values())


class Step(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.runner = model, unpadded(model)

    def forward(self):
        return run(self.runner).loss(0.1)


@pytest.mark.parametrize("kind", ["t5", "llama", "gemma3_text"])
def test_ddp_sees_every_gradient_once(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    model = tiny(kind)
    expected = gradients(model, Step(model)())
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        ddp = nn.parallel.DistributedDataParallel(Step(model))
        for _ in range(2):  # a weight that DDP missed raises in the next step
            torch.testing.assert_close(gradients(model, ddp()), expected)
    finally:
        torch.distributed.destroy_process_group()
