import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForQuestionAnswering

from relit.models.packing import attention
from relit.models.packing.encoder import UnpaddedEncoder
from relit.models.packing.span_loss import span_loss

OUTPUTS = ("start_logits", "end_logits")
LENGTHS = [11, 30, 1, 29, 11, 17]
SPECIFIC = {
    "distilbert": {"hidden_dim": 32},
    "modernbert": {"local_attention": 16, "global_attn_every_n_layers": 2},
    "convbert": {"embedding_size": 16},
}


def tiny(kind, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        kind,
        vocab_size=50,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=40,
        pad_token_id=1,
        **SPECIFIC.get(kind, {}),
        **settings,
    )
    return AutoModelForQuestionAnswering.from_config(config).eval()


def batch(types=False):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(2, 50, (len(LENGTHS), 32), generator=generator)
    ids[torch.arange(32) >= torch.tensor(LENGTHS)[:, None]] = 1
    ids[1, 4] = 1  # the padding token, written out in the text
    inputs = {"input_ids": ids}
    if types:
        inputs["token_type_ids"] = torch.randint(2, ids.shape, generator=generator)
    return inputs


def one_at_a_time(model, inputs):
    results = [
        model(**{name: values[i : i + 1, :length] for name, values in inputs.items()})
        for i, length in enumerate(LENGTHS)
    ]
    return tuple(
        torch.cat(
            [
                nn.functional.pad(getattr(result, name), (0, 32 - length))
                for result, length in zip(results, LENGTHS, strict=True)
            ]
        )
        for name in OUTPUTS
    )


def gradients(model, outputs):
    model.zero_grad()
    targets = torch.tensor(LENGTHS) // 2
    sum(span_loss(logits, targets, LENGTHS, 0.1).mean() for logits in outputs).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_exact(encoder, inputs):
    model = encoder.model
    actual, expected = encoder(inputs, LENGTHS), one_at_a_time(model, inputs)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(
        gradients(model, actual), gradients(model, expected), atol=1e-5, rtol=1e-5
    )


def input_shapes(encoder):
    shapes = []
    table = encoder.model.get_input_embeddings()
    with table.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape))):
        encoder(batch(), LENGTHS)
    return shapes


def messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "relit"]


@pytest.fixture(params=["loop", "as on a GPU"])
def either_path(request, monkeypatch):
    monkeypatch.setattr(attention, "_loops_cheaply", lambda _: request.param == "loop")


@pytest.mark.parametrize(
    "kind", ["bert", "distilbert", "roberta", "xlm-roberta", "electra", "modernbert"]
)
def test_packed_equals_one_window_at_a_time(kind, either_path, caplog):
    # Large weights make attention sharp, so that a wrong window shows.
    encoder = UnpaddedEncoder(tiny(kind, initializer_range=0.2), OUTPUTS)
    assert_exact(encoder, batch(types=kind == "bert"))
    assert input_shapes(encoder) == [(1, sum(LENGTHS))]
    assert not messages(caplog)


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [("deberta-v2", "sorted"), ("mpnet", "sorted"), ("roformer", "sorted"), ("convbert", "equal")],
)
def test_models_that_cannot_pack_are_right_and_say_so_once(kind, strategy, caplog):
    encoder = UnpaddedEncoder(tiny(kind), OUTPUTS)
    assert_exact(encoder, batch())
    assert_exact(encoder, batch())
    assert encoder.strategy == strategy
    (message,) = messages(caplog)
    assert type(encoder.model).__name__ in message and "PackedMask" not in message


def test_packing_off_sorts_quietly(caplog):
    encoder = UnpaddedEncoder(tiny("bert"), OUTPUTS, packing=False)
    assert_exact(encoder, batch(types=True))
    assert input_shapes(encoder) == [(2, 30), (1, 17), (2, 11), (1, 1)]
    assert not messages(caplog)


class Recurrent(nn.Module):
    """Takes no mask, and reads padding if it is given any."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 4)
        self.rnn = nn.GRU(4, 1, batch_first=True, bidirectional=True)

    def forward(self, input_ids):
        start, end = self.rnn(self.table(input_ids))[0].unbind(-1)
        return SimpleNamespace(start_logits=start, end_logits=end)


def test_plain_module():
    assert_exact(UnpaddedEncoder(Recurrent(), OUTPUTS), batch())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", [None, "leak", "positions"])
def test_check_catches_faults_in_a_fresh_model(fault, dtype, monkeypatch):
    def leaky(query, key, value, *_):
        heads_first = (x.transpose(0, 1) for x in (query, key, value))
        return nn.functional.scaled_dot_product_attention(*heads_first).transpose(0, 1)

    def from_zero(model, rows):
        return {**rows.packed(), "position_ids": rows.layout.positions[None]}

    if fault == "leak":
        monkeypatch.setattr(attention, "_attend_in_turn", leaky)
    if fault == "positions":
        monkeypatch.setattr("relit.models.packing.encoder.packed_inputs", from_zero)
    encoder = UnpaddedEncoder(tiny("roberta").to(dtype), OUTPUTS)
    encoder(batch(), LENGTHS)
    assert encoder.strategy == ("sorted" if fault else "packed")


@pytest.mark.parametrize("kind", ["bert", "modernbert", "mpnet"])
def test_check_leaves_no_trace(kind):
    model = tiny(kind).train()
    model.base_model.embeddings.eval()
    modes = [module.training for module in model.modules()]
    encoder = UnpaddedEncoder(model, OUTPUTS)
    results = []
    for _ in range(2):  # only the first call checks
        torch.manual_seed(0)
        with torch.inference_mode(), torch.autocast("cpu"):
            results.append((encoder(batch(), LENGTHS), torch.get_rng_state()))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert [module.training for module in model.modules()] == modes
    model.eval()
    assert_exact(encoder, batch())


def test_model_is_stock_between_calls_even_after_an_error(tmp_path):
    model = tiny("bert")
    stock = copy.deepcopy(model)
    encoder = UnpaddedEncoder(model, OUTPUTS)
    encoder(batch(), LENGTHS)
    with pytest.raises(IndexError):
        encoder({"input_ids": batch()["input_ids"] + 50}, LENGTHS)
    padded = {**batch(), "attention_mask": batch()["input_ids"] != 1}
    assert torch.equal(model(**padded).start_logits, stock(**padded).start_logits)
    model.save_pretrained(tmp_path / "used")
    stock.save_pretrained(tmp_path / "stock")
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "used" / file.name).read_bytes()
    assert_exact(pickle.loads(pickle.dumps(encoder)), batch())


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_dropout(reentrant, either_path):
    model = tiny("bert").train()
    encoder = UnpaddedEncoder(model, OUTPUTS)
    torch.manual_seed(0)
    expected = gradients(model, encoder(batch(), LENGTHS))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(0)
    outputs = encoder(batch(), LENGTHS)
    encoder({"input_ids": batch()["input_ids"][:2]}, [3, 5])  # another layout, before backward
    torch.testing.assert_close(gradients(model, outputs), expected)
    assert encoder.strategy == "packed"
    assert model.config._attn_implementation == "sdpa"


def test_attention_dropout_is_the_stock_one(either_path):
    model = tiny("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.5).train()
    encoder = UnpaddedEncoder(model, OUTPUTS)
    inputs = {"input_ids": batch()["input_ids"][:1, :11]}
    torch.manual_seed(0)
    actual = encoder(inputs, [11])[0]
    torch.manual_seed(0)
    torch.testing.assert_close(actual, model(**inputs).start_logits)
    assert not torch.allclose(actual, encoder(inputs, [11])[0])


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_bf16_autocast(kind, either_path):
    model = tiny(kind)
    encoder = UnpaddedEncoder(model, OUTPUTS)
    with torch.autocast("cpu"):
        outputs = encoder(batch(), LENGTHS)
    assert encoder.strategy == "packed"
    assert outputs[0].dtype == torch.bfloat16
    actual, expected = (
        torch.cat([g.flatten() for g in gradients(model, x).values()])
        for x in (outputs, one_at_a_time(model, batch()))
    )
    assert (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("lengths", [[3], [3, 0], [3, 33]])
def test_lengths_must_fit_the_batch(lengths):
    with pytest.raises(ValueError, match="2 lengths from 1 to 32"):
        UnpaddedEncoder(Recurrent(), OUTPUTS)({"input_ids": batch()["input_ids"][:2]}, lengths)


def test_a_cpu_evaluates_a_long_row_in_parts_and_trains_on_it_whole(monkeypatch):
    encoder = UnpaddedEncoder(tiny("bert", initializer_range=0.2), OUTPUTS)
    whole = encoder(batch(), LENGTHS)
    monkeypatch.setattr("relit.models.packing.encoder._EVALUATION_TOKENS_PER_THREAD", 29)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert input_shapes(encoder) == [(1, sum(LENGTHS))]
    with torch.no_grad():
        assert [tokens for _, tokens in input_shapes(encoder)] == [11, 30, 1, 29, 28]
        torch.testing.assert_close(encoder(batch(), LENGTHS), whole, atol=1e-5, rtol=1e-5)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
        assert input_shapes(encoder) == [(1, sum(LENGTHS))]
