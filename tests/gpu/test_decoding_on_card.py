"""Generation on a card: the same texts as transformers', with no more waiting."""

import pytest
import torch

from tests.models import test_decoding as decoding
from tests.support import card, pretend_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def check_texts(kind):
    model = decoding.network(kind).cuda()
    encoded = decoding.encoded_for_the_loss(model) if model.config.is_encoder_decoder else None
    decoding.assert_only_unfinished_rows_run(model, decoding.SAMPLING, encoded=encoded)


def waits_and_steps(kind):
    """For relit and for the stock `generate`, on prompts of one length."""
    model, prompts = decoding.network(kind).cuda(), [[token, 5] for token in range(3, 27)]
    steps = []
    model.register_forward_hook(lambda _, __, output: steps.append(len(output.logits)))

    def stock(model, prompts, settings):
        ids, mask = torch.tensor(prompts), torch.ones(len(prompts), 2, dtype=torch.long)
        return model.generate(ids.cuda(), attention_mask=mask.cuda(), **settings).tolist()

    counts = []
    for writer in (decoding.generate, stock):
        steps.clear()
        pretend_gpu.syncs.clear()
        with torch.autocast("cuda", torch.bfloat16):
            writer(model, prompts, decoding.GREEDY | {"no_repeat_ngram_size": 1})
        counts.append((pretend_gpu.syncs.total(), list(steps)))
    return counts


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_rows_leave_and_texts_stay(kind, on_card):
    on_card(check_texts, kind)


@pytest.mark.skipif(card.IS_REAL, reason="only the pretend GPU counts every wait")
@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_the_host_waits_no_more_often_than_in_transformers(kind, on_card):
    (waits, rows), (stock_waits, stock_rows) = on_card(waits_and_steps, kind)
    assert len(rows) == len(stock_rows) and len(set(rows)) > 2
    assert waits <= stock_waits
