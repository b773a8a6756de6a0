"""The FLOPs worked out from lengths, against torch's count of the products that really run."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, BertConfig, BertForQuestionAnswering

from relit.models.flops import WorkCounter
from relit.models.pixel import PatchBatch, PixelClassifier, PixelMAEConfig
from tests.models.test_pixel_networks import TINY, examples, tiny
from tests.support import tiny_causal, tiny_pixels, tiny_seq2seq

LENGTHS, TARGETS = [9, 4, 14], [3, 11, 6]


def counted(network, *batches):
    work = WorkCounter(network)
    for batch in batches:
        work.add(batch)
    return work


def products_of(run):
    """Forward and backward, without attention, whose fused CPU kernel torch does not count."""
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        run().backward()
    return counter.get_total_flops()


def attention_of(width, pairs):
    """Two products forward and four backward, each a multiplication and an addition."""
    return 12 * width * pairs


def causal_pairs(lengths):
    return sum(torch.ones(n, n).tril().sum().item() for n in lengths)


def ids(length):
    return torch.full((1, length), 5)


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    return BertForQuestionAnswering(BertConfig(num_hidden_layers=3, vocab_size=9, **sizes))


def test_an_encoder():
    network = bert()
    network.set_attn_implementation("eager")  # Its attention is then counted too.
    expected = products_of(lambda: sum(network.bert(ids(n))[0].sum() for n in LENGTHS))
    work = counted(network, {"lengths": LENGTHS[:1]}, {"lengths": LENGTHS[1:]})
    assert (work.tokens, work.flops()) == (27, expected)


def test_frozen_weights_take_no_gradient():
    network = bert().eval()
    network.bert.encoder.requires_grad_(False)
    expected = products_of(lambda: network.bert(ids(9))[0].sum()) + attention_of(3 * 16, 81)
    assert counted(network, {"lengths": [9]}).flops() == expected


@pytest.mark.parametrize(
    ("settings", "width"),
    [
        (tiny_causal.GPT2, 16),
        (tiny_causal.LLAMA | {"head_dim": 12}, 24),
        (tiny_causal.LLAMA | {"model_type": "mixtral", "experts_implementation": "eager"}, 16),
    ],
    ids=["gpt2", "llama", "experts"],
)
@pytest.mark.parametrize("scored", [{}, {"counts": {"loss": 8 + 2 + 6}}])
def test_a_decoder(settings, width, scored):
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings)).eval()
    read = [n - 1 for n in LENGTHS]
    rows = list(zip(read, [8, 2, 6] if scored else read, strict=True))
    expected = products_of(
        lambda: sum(network(ids(n), logits_to_keep=kept).logits.sum() for n, kept in rows)
    )
    work = counted(network, {"lengths": LENGTHS} | scored)
    assert work.tokens == 27
    # Rotary angles are a small product too.
    assert work.flops() == pytest.approx(expected + attention_of(width, causal_pairs(read)), 2e-3)


@pytest.mark.parametrize(
    ("kind", "deeper"), [("t5", "num_decoder_layers"), ("bart", "decoder_layers")]
)
def test_an_encoder_decoder(kind, deeper):
    network = tiny_seq2seq.network(kind, attn_implementation="eager", **{deeper: 2})
    pairs = list(zip(LENGTHS, TARGETS, strict=True))
    whole = products_of(lambda: sum(network(ids(n), labels=ids(m)).loss for n, m in pairs))
    masked = attention_of(2 * 16, sum(m * m for m in TARGETS) - causal_pairs(TARGETS))
    work = counted(network, {"lengths": LENGTHS, "target_lengths": TARGETS})
    assert (work.tokens, work.flops()) == (47, whole - masked)


def test_the_pixel_networks():
    patches, masks, _ = examples((41, 60, 5, 3, 20))
    texts = np.array([9, 16, 1, 2, 4])
    batch = PatchBatch.collate(patches, masks, [np.ones(n, int) for n in texts])
    seen, whole = 1 + batch.lengths - batch.masked_lengths, 1 + batch.lengths
    encoder = attention_of(2 * 24, (seen**2).sum())
    decoders = attention_of(2 * 16, (whole[batch.masked_lengths > 0] ** 2).sum())
    decoders += attention_of(2 * 32, causal_pairs(texts) + (texts * seen).sum())

    mae = tiny()
    expected = products_of(lambda: sum(loss.total for loss in mae(batch).values()))
    work = counted(mae, {"inputs": batch})
    assert work.tokens == 129 + 32
    # Pixels take no gradient, and CLS is no patch: at this width the projection is large.
    unneeded = 2 * 768 * 24 * (int((~batch.mask).sum()) + 3 * 5)
    assert work.flops() - unneeded == expected + encoder + decoders

    classifier = PixelClassifier(PixelMAEConfig(**TINY))
    expected = products_of(lambda: classifier.encoder(batch)[0].sum())
    assert counted(classifier, {"inputs": batch}).flops() - unneeded == expected + encoder


def test_the_pixel_decoder():
    network = tiny_pixels.lm().model
    patches, _, _ = examples((16, 16, 0))
    batch = PatchBatch.collate(patches, None, [np.ones(n, int) for n in (20, 31, 9)])
    expected = products_of(lambda: sum(loss.total for loss in network(batch).values()))
    expected += attention_of(16, causal_pairs([20 + 20, 20 + 31, 1 + 9]))
    unneeded = 2 * 768 * 16 * 32  # Pixels take no gradient.
    assert counted(network, {"inputs": batch}).flops() - unneeded == pytest.approx(expected, 1e-3)


def test_an_unknown_network_has_tokens_but_no_flops():
    work = counted(torch.nn.Linear(2, 2), {"lengths": LENGTHS}, {"input_ids": ids(4)})
    assert (work.tokens, work.flops()) == (27, 0)
