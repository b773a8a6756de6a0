"""Causal language modelling against plain loops over transformers' own models."""

import copy
import json
import math
from types import SimpleNamespace

import pytest
import torch
from lightning import Callback
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchmetrics.aggregation import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from relit import RelitError
from relit.callbacks import MinLRCosine
from relit.datamodules import CausalLMDataModule
from relit.lit_modules import CausalLMModule
from tests.support import tiny_causal as tiny
from tests.support.processes import run

SAMPLING = {"do_sample": True, "max_new_tokens": 6}


def scores_of(folder, module, **data):
    data = CausalLMDataModule(**data)
    return tiny.trainer(folder).test(module, datamodule=data, verbose=False)[0]


def lines_of(folder, split):
    lines = (folder / split / "predictions.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


@torch.no_grad()
def strided_logits(model, ids, length, stride):
    """For each token but the first, the logits of the first window that holds it."""
    rows, stop = [], min(length, len(ids))
    while len(rows) < len(ids) - 1:
        start = max(0, stop - length)
        rows += model(torch.tensor([ids[start:stop]])).logits[0, len(rows) - start : -1]
        stop = min(stop + stride, len(ids))
    return torch.stack(rows)


class Ranked(nn.Module):
    """Whatever it reads, it ranks the tokens by id."""

    def __init__(self, logits):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor(logits))

    def forward(self, input_ids):
        return SimpleNamespace(logits=self.logits.expand(*input_ids.shape, -1))


def test_ranks_1_2_and_11_give_an_mrr_of_a_half(tmp_path):
    module = CausalLMModule(Ranked([-float(rank) for rank in range(12)]))
    scores = scores_of(tmp_path, module, test=[{"tokens": [5, 0, 1, 10]}])
    assert scores["test_mrr"] == pytest.approx(50)
    assert scores["test_accuracy"] == pytest.approx(100 / 3)


def test_smoothing_enters_the_loss_and_not_the_perplexity(tmp_path):
    module = CausalLMModule(Ranked([2.0, 0.0, 0.0]), label_smoothing=0.1)
    scores = scores_of(tmp_path, module, test=[{"tokens": [1, 0]}])
    assert scores["test_loss"] == pytest.approx(0.3729, abs=1e-4)
    assert scores["test_perplexity"] == pytest.approx(1 + 2 / math.e**2)


def test_an_unknown_target_earns_nothing_even_when_ranked_first(tmp_path):
    module = CausalLMModule(Ranked([1.0, 2.0] + [0.0] * 15), tokenizer=tiny.tokenizer())
    scores = scores_of(tmp_path, module, test=["red mystery"])  # Targets: unknown, the end.
    assert (scores["test_mrr"], scores["test_accuracy"]) == (25, 0)
    assert scores["test_unknown_percent"] == 50


@pytest.mark.parametrize("batch_size", [1, 3, 64])
def test_scores_equal_a_strided_loop_at_any_batch_size(tmp_path, batch_size):
    texts = tiny.texts(7, longest=40)
    accuracy = MulticlassAccuracy(tiny.VOCABULARY, average="micro")
    module = tiny.module(metrics={"own": accuracy})
    scores = scores_of(tmp_path, module, test=texts, stride=5, batch_size=batch_size)

    sequences = [[*tiny.ids_of(text), tiny.EOS] for text in texts]
    logits = torch.cat([strided_logits(module.model.eval(), ids, 16, 5) for ids in sequences])
    targets = torch.tensor([token for ids in sequences for token in ids[1:]])
    ranks = (logits.argsort(dim=1, descending=True) == targets[:, None]).long().argmax(dim=1) + 1
    loss = cross_entropy(logits, targets).item()
    assert scores["test_loss"] == pytest.approx(loss, rel=1e-6)
    assert scores["test_perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert scores["test_mrr"] == pytest.approx(100 * ((ranks <= 10) / ranks).mean().item())
    assert scores["test_accuracy"] == pytest.approx(100 * (ranks == 1).float().mean().item())
    assert scores["test_accuracy"] == pytest.approx(100 * scores["test_own"])


def one_step(folder, config, batch_size, accumulate, packing=True):
    """With plain SGD at rate 1, the change in the weights is the gradient."""
    module = tiny.module(config, lr=1.0, optimizer=torch.optim.SGD, packing=packing)
    before = copy.deepcopy(module.model)
    data = CausalLMDataModule(tiny.texts(6, longest=30, seed=3), batch_size=batch_size, stride=8)
    trainer = tiny.trainer(folder, max_epochs=1, accumulate_grad_batches=accumulate)
    trainer.fit(module, datamodule=data)
    assert trainer.global_step == 1
    assert [runner.strategy for runner in module._runners.values()] == [
        "packed" if packing else "sorted"
    ]

    # The reference: one padded batch through transformers' own loss.
    batch = data.collate_examples(list(data.train_dataloader().dataset), "train")
    assert len(set(batch["lengths"])) > 2 and any(batch["extended"])
    overlap = torch.arange(16) < torch.tensor(batch["extended"])[:, None]
    labels = batch["input_ids"].masked_fill(overlap | (batch["attention_mask"] == 0), -100)
    loss = before(batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss
    loss.backward()
    assert trainer.callback_metrics["loss"].item() == pytest.approx(loss.item(), rel=1e-6)
    for old, new in zip(before.parameters(), module.model.parameters(), strict=True):
        torch.testing.assert_close(old - new, old.grad, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("config", [tiny.GPT2 | tiny.NO_DROPOUT, tiny.LLAMA], ids=["gpt2", "llama"])
@pytest.mark.parametrize("layout", [(12, 1, True), (2, 6, True), (3, 4, False)])
def test_a_step_has_the_gradient_of_one_padded_batch(tmp_path, config, layout):
    one_step(tmp_path, config, *layout)


def evaluate_and_continue(folder):
    results = []
    for count in (7, 1):
        module = tiny.module(generation=SAMPLING)
        texts = tiny.texts(count, longest=30)
        scores = scores_of(folder, module, test=texts, batch_size=2, prompt_length=3)
        scores = {k: v for k, v in scores.items() if not k.endswith(("runtime", "second"))}
        results.append((scores, module.global_rank == 0 and lines_of(folder, "test")))
    return results


def step_and_evaluate(folder, ranks):
    one_step(folder, tiny.GPT2 | tiny.NO_DROPOUT, 1, 12 // ranks)
    return evaluate_and_continue(folder)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_change_no_gradient_score_or_sample(tmp_path, ranks):
    several = run(step_and_evaluate, tmp_path, ranks, ranks=ranks)[0]
    alone = evaluate_and_continue(tmp_path)
    assert [len(lines) for _, lines in alone] == [7, 1]
    for (scores, lines), (own_scores, own_lines) in zip(several, alone, strict=True):
        assert scores == pytest.approx(own_scores, rel=1e-5)
        assert lines == own_lines


class Watch(Callback):
    def __init__(self):
        self.seen, self.modes = [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.seen += batch["index"]
        self.modes.append(all(part.training for part in module.model.modules()))


def test_a_fit_uses_every_example_with_dropout_on_and_scores_as_validate_does(tmp_path):
    tiny.module(tiny.GPT2).model.save_pretrained(tmp_path / "base")
    watch, counter = Watch(), CharacterCount()
    module = tiny.module(str(tmp_path / "base"), lr=1e-2, continuation_metrics={"n": counter})
    data = CausalLMDataModule(tiny.texts(9), tiny.texts(3, seed=1), batch_size=2, prompt_length=2)
    callbacks = [watch, MinLRCosine(min_lr=1e-3)]
    trainer = tiny.trainer(tmp_path, max_epochs=3, accumulate_grad_batches=2, callbacks=callbacks)
    trainer.fit(module, datamodule=data)
    assert sorted(watch.seen) == sorted(3 * list(range(9))) and all(watch.modes)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-3)
    during = dict(trainer.callback_metrics)
    (after,) = trainer.validate(module, datamodule=data, verbose=False)
    for name in ("eval_loss", "eval_perplexity", "eval_mrr", "eval_n", "eval_hit_limit_percent"):
        assert after[name] == during[name].item()


@pytest.mark.parametrize(
    "options",
    [{"fast_dev_run": True}, {"limit_val_batches": 1, "max_steps": 1, "precision": "bf16-mixed"}],
)
def test_partial_evaluation_and_mixed_precision(tmp_path, options):
    trainer = tiny.trainer(tmp_path, val_check_interval=1, **options)
    data = CausalLMDataModule(tiny.texts(4), tiny.texts(5), batch_size=2)
    trainer.fit(tiny.module(), datamodule=data)
    assert 1 < trainer.callback_metrics["eval_perplexity"] < 100


def test_the_end_token_is_learned_though_it_is_also_the_padding(tmp_path):
    module = tiny.module(lr=3e-2)
    data = CausalLMDataModule(["red green", "one two three salt iron"])
    tiny.trainer(tmp_path, max_epochs=25).fit(module, datamodule=data)
    assert module.generate(["red", "one two"]) == [" green", " three salt iron"]


def test_a_foreign_loader_is_scored_on_its_labels(tmp_path):
    module = tiny.module()
    ids = torch.tensor([[3, 4, 5, 6, 7], [8, 9, 10, 0, 0]])
    mask = (ids != 0).long()
    labels = torch.tensor([[-100, -100, 5, 6, 7], [8, 9, 10, -100, -100]])

    def loss(**batch):
        loader = DataLoader([{"input_ids": ids, "attention_mask": mask} | batch], batch_size=None)
        return tiny.trainer(tmp_path).test(module, loader, verbose=False)[0]["test_loss"]

    for given in (labels, None):
        full = ids.masked_fill(mask == 0, -100) if given is None else given
        expected = module.model(ids, attention_mask=mask, labels=full).loss.item()
        assert loss(**{} if given is None else {"labels": given}) == pytest.approx(expected)
    with pytest.raises(RelitError, match="labels must be the input_ids"):
        loss(labels=labels.roll(-1, 1))
    with pytest.raises(RelitError, match="padded on the right"):
        loss(attention_mask=mask.flip(1))


def test_an_encoder_is_refused_and_gpt_neox_is_not():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    with pytest.raises(RelitError, match="is an encoder"):
        CausalLMModule({"model_type": "bert", "intermediate_size": 16, **sizes})
    neox = CausalLMModule({"model_type": "gpt_neox", "intermediate_size": 16, **sizes})
    assert neox.model.training


# Continuing prompts.


class CharacterCount(MeanMetric):
    given = None

    def update(self, predictions, references):
        CharacterCount.given = predictions, references
        super().update(torch.tensor([float(len(text)) for text in predictions]))


def greedy(model, ids, tokens):
    new = []
    while len(new) < tokens:
        new.append(model(torch.tensor([ids + new])).logits[0, -1].argmax().item())
        if new[-1] == tiny.EOS:
            break
    return "".join(f" {tiny.WORDS[token - 2]}" for token in new if token > tiny.UNKNOWN)


def test_predictions_are_each_prompts_own_continuation_in_input_order(tmp_path):
    prompts = [*tiny.texts(3, longest=8), "", *tiny.texts(3, longest=8, seed=1)]
    module = tiny.module(generation={"max_new_tokens": 5})
    data = CausalLMDataModule(predict=prompts, batch_size=3)
    tiny.trainer(tmp_path).predict(module, datamodule=data)
    lines = lines_of(tmp_path, "predict")
    expected = [greedy(module.model, tiny.ids_of(text) or [tiny.EOS], 5) for text in prompts]
    assert [line["prompt"] for line in lines] == prompts
    assert [line["prediction"].split() for line in lines] == [text.split() for text in expected]
    assert module.generate(prompts, batch_size=2) == [line["prediction"] for line in lines]
    assert len(set(expected)) > 3


def test_the_calls_settings_beat_the_modules_and_sampling_is_seeded():
    module = tiny.module(generation=SAMPLING | {"suppress_tokens": [tiny.EOS, tiny.UNKNOWN]})
    prompts = ["red"] * 4
    sampled = module.generate(prompts)
    assert len(set(sampled)) > 1 and sampled == module.generate(prompts, batch_size=1)
    assert len(set(module.generate(prompts, do_sample=False))) == 1
    assert len(module.generate(["red"], max_new_tokens=2)[0].split()) == 2
    assert len(module.generate(["red"], max_length=4)[0].split()) == 3
    assert module.generate(prompts, seed=1) != sampled


def test_a_continuation_goes_past_the_last_position_from_the_latest_half(caplog):
    module = tiny.module(generation={"suppress_tokens": [tiny.EOS, tiny.UNKNOWN]})
    short, long = "red green blue", " ".join(tiny.WORDS * 2)
    whole, from_long = module.generate([short, long], max_new_tokens=21)
    assert len(whole.split()) == len(from_long.split()) == 21
    assert "1 of 2 prompts fill the model's 16 positions" in caplog.text
    (first,) = module.generate([short], max_new_tokens=13)
    (second,) = module.generate([" ".join(first.split()[-8:])], max_new_tokens=8)
    assert whole == first + second


def test_the_models_own_length_and_the_default_also_go_past_the_last_position():
    module = tiny.module(generation={"suppress_tokens": [tiny.EOS, tiny.UNKNOWN]})
    nearly_full = [" ".join(tiny.WORDS)]
    assert len(module.generate(nearly_full)[0].split()) == 256
    module.model.generation_config.max_new_tokens = 5
    assert len(module.generate(nearly_full)[0].split()) == 5
    assert len(module.generate(nearly_full, max_length=16)[0].split()) == 1


def test_metrics_get_the_continuation_only_and_cut_outputs_are_reported(tmp_path):
    generation = {"max_new_tokens": 3, "suppress_tokens": [tiny.EOS, tiny.UNKNOWN]}
    module = tiny.module(generation=generation, continuation_metrics={"n": CharacterCount()})
    texts = ["red green blue river", " ".join(tiny.WORDS * 2)]  # The second has several windows.
    scores = scores_of(tmp_path, module, test=texts, prompt_length=2)
    predictions, references = CharacterCount.given
    assert predictions == module.generate(["red green"] * 2)
    assert references[0] == [" blue river"]
    assert scores["test_hit_limit_percent"] == 100
    with pytest.raises(RelitError, match=r"set data\.prompt_length"):
        scores_of(tmp_path, module, test=texts)


def test_with_no_tokenizer_ids_go_in_and_come_out(tmp_path):
    module = tiny.module(tokenizer=None, generation={"max_new_tokens": 3, "min_new_tokens": 3})
    data = CausalLMDataModule(predict=[{"tokens": [4, 5]}])
    tiny.trainer(tmp_path).predict(module, datamodule=data)
    expected = module.model.generate(torch.tensor([[4, 5]]), **module.generation)[0, 2:].tolist()
    assert lines_of(tmp_path, "predict") == [{"prompt": [4, 5], "prediction": expected}]


@pytest.mark.slow
def test_distilgpt2_on_wikitext_equals_a_strided_loop(tmp_path, shared_data):
    raw = (shared_data / "wikitext2" / "wiki.test.raw").read_bytes()
    (tmp_path / "slice.raw").write_bytes(raw[:600])
    module = CausalLMModule("distilbert/distilgpt2")
    options = {"format": "documents", "max_length": 64, "stride": 48, "add_eos": False}
    scores = scores_of(tmp_path, module, test=tmp_path / "slice.raw", **options)

    ids = module.tokenizer((tmp_path / "slice.raw").read_text())["input_ids"]
    logits = strided_logits(module.model.eval(), ids, 64, 48)
    expected = cross_entropy(logits, torch.tensor(ids[1:])).exp().item()
    assert len(ids) > 112 and "test_unknown_percent" not in scores
    assert scores["test_perplexity"] == pytest.approx(expected, rel=1e-5)
