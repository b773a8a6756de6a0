"""Labels of -100 and a router's auxiliary loss, against transformers' own loss."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import DataCollatorForLanguageModeling, DataCollatorWithFlattening

from relit import RelitError
from relit.datamodules import CausalLMDataModule, Seq2SeqDataModule
from relit.lit_modules import Seq2SeqModule
from tests.support import tiny_causal as tiny

ROWS = [[2, 3, 4, 5, 6, 7, 8, 0], [9, 10, 11], [12, 13, 14, 15, 0]]
LABELS = [[-100, -100, 4, -100, -100, 7, -100, 0], [-100, 10, -100], [12, 13, -100, 15, 0]]
RECORDS = [{"tokens": row, "labels": labels} for row, labels in zip(ROWS, LABELS, strict=True)]
UNLABELLED = [{"tokens": row} for row in ROWS]
STEPPING = {"lr": 1.0, "optimizer": torch.optim.SGD}
_EXPERTS = {"num_hidden_layers": 2, "num_experts_per_tok": 2, "output_router_logits": True}
_EXPERTS |= {"router_aux_loss_coef": 0.5}
MIXTRAL = tiny.LLAMA | _EXPERTS | {"model_type": "mixtral", "num_local_experts": 4}
QWEN = tiny.LLAMA | _EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4}
QWEN |= {"moe_intermediate_size": 16}


def collate(examples):
    def padded(rows, value):
        return torch.tensor([row + [value] * (8 - len(row)) for row in rows])

    rows = [list(example["input_ids"]) for example in examples]
    return {
        "input_ids": padded(rows, 0),
        "attention_mask": padded([[1] * len(row) for row in rows], 0),
        "labels": padded([LABELS[ROWS.index(row)] for row in rows], -100),
    }


def batch_of(rows):
    return collate([{"input_ids": row} for row in rows])


def assert_stepped(reference, module):
    for before, after in zip(reference.parameters(), module.model.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("source", ["records", "records with text", "collator", "loader"])
def test_labels_are_honoured_anywhere_in_a_row(tmp_path, source):
    data = {
        "records": CausalLMDataModule(RECORDS, batch_size=1),
        "records with text": CausalLMDataModule([r | {"text": "red"} for r in RECORDS]),
        "collator": CausalLMDataModule(UNLABELLED, batch_size=2, collator=collate),
        "loader": DataLoader([{"input_ids": row} for row in ROWS], 3, collate_fn=collate),
    }[source]
    module = tiny.module(**STEPPING)
    reference = copy.deepcopy(module.model)
    reference(**batch_of(ROWS)).loss.backward()
    accumulate = 1 if source == "loader" else 3
    tiny.trainer(tmp_path, max_steps=1, accumulate_grad_batches=accumulate).fit(module, data)
    assert_stepped(reference, module)


def test_windows_score_each_labelled_token_once():
    nothing = {"tokens": [2, 3], "labels": [2, -100]}
    data = CausalLMDataModule(test=[RECORDS[0], nothing], max_length=3, stride=1)
    shown = data.show_batch(split="test", limit=9)
    assert [row["text"] for row in shown] == ["[2, 3]⟦[4]⟧", "[5, 6]⟦[7]⟧", "[7, 8]⟦[0]⟧"]


def test_a_texts_class_is_not_taken_for_labels():
    records = [{"text": "red green", "labels": labels} for labels in (1, [0, 1], "good")]
    data = CausalLMDataModule(test=records, tokenizer=tiny.tokenizer())
    assert data.count_targets(next(iter(data.test_dataloader()))) == {"loss": 6}


def test_the_stock_collator_keeps_an_end_token_that_also_pads():
    collator = DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)
    data = CausalLMDataModule(test=UNLABELLED, collator=collator)
    assert data.count_targets(next(iter(data.test_dataloader()))) == {"loss": 7 + 2 + 4}


@pytest.mark.parametrize(
    ("records", "collator", "cause"),
    [
        ([{"tokens": [2, 3, 4], "labels": [3, 4, -100]}], None, "unshifted"),
        ([{"tokens": [2, 3, 4], "labels": [-100, 3]}], None, "unshifted"),
        ([{"text": "red", "input_ids": [2, 3], "labels": [-100, 3]}], None, "tokens: input_ids"),
        ([{"tokens": [2, 3, 4, 5], "position_ids": [0, 1, 0, 1]}], None, "position_ids"),
        (UNLABELLED, DataCollatorWithFlattening(), "position_ids"),
    ],
)
def test_what_cannot_be_honoured_is_refused(records, collator, cause):
    data = CausalLMDataModule(test=records, tokenizer=tiny.tokenizer(), collator=collator)
    with pytest.raises(RelitError, match=cause):
        data.show_batch(split="test")


def test_a_foreign_batch_may_have_positions_unless_they_restart():
    module, batch = tiny.module(), batch_of(ROWS)
    assert module(batch | {"position_ids": torch.arange(8)[None]}).counts == [3, 1, 3]
    with pytest.raises(RelitError, match="position_ids"):
        module(DataCollatorWithFlattening()([{"input_ids": row} for row in ROWS]))


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("config", [MIXTRAL, QWEN], ids=["mixtral", "qwen3_moe"])
def test_a_routers_loss_is_trained_and_logged(tmp_path, config, packing, caplog):
    module = tiny.module(config, packing=packing, **STEPPING)
    reference = copy.deepcopy(module.model)
    result = reference(**batch_of(ROWS))
    result.loss.backward()
    trainer = tiny.trainer(tmp_path, max_steps=1, log_every_n_steps=1)
    trainer.fit(module, CausalLMDataModule(RECORDS))
    assert_stepped(reference, module)
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    assert logged["router_loss"] == pytest.approx(result.aux_loss.item())
    assert logged["loss"] + 0.5 * logged["router_loss"] == pytest.approx(result.loss.item())
    assert "cannot run" not in caplog.text and "router" not in caplog.text
    assert len(module.generate(["red", "red green"], max_new_tokens=3, min_new_tokens=3)) == 2
    assert module.model.config.output_router_logits


def test_micro_batches_are_balanced_apart_and_weigh_as_their_targets(tmp_path):
    module = tiny.module(MIXTRAL, **STEPPING)
    reference = copy.deepcopy(module.model)
    for row, targets in zip(ROWS, (3, 1, 3), strict=True):
        (reference(**batch_of([row])).loss * targets / 7).backward()
    data = CausalLMDataModule(RECORDS, batch_size=1)
    tiny.trainer(tmp_path, max_steps=1, accumulate_grad_batches=3).fit(module, data)
    assert_stepped(reference, module)


def test_seq2seq_trains_a_decoders_router_too(tmp_path):
    module = Seq2SeqModule(MIXTRAL, tokenizer=tiny.tokenizer(), **STEPPING)
    reference = copy.deepcopy(module.model)
    ids, labels = torch.tensor([[2, 4, 3, 0]]), torch.tensor([[-100, -100, 3, 0]])
    reference(input_ids=ids, labels=labels).loss.backward()
    data = Seq2SeqDataModule([{"source": "red", "target": "green"}], separator=" blue")
    tiny.trainer(tmp_path, max_steps=1).fit(module, data)
    assert_stepped(reference, module)
