import logging
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from relit import RelitError
from relit.callbacks import FreezeBackbone, FreezeEmbeddings
from tests.conftest import ROOT
from tests.support.toy_module import (
    BeforeStep,
    Manual,
    Toy,
    batches,
    quiet_trainer,
    unsized_batches,
)

TABLE = {"body.0.weight"}
BODY = TABLE | {"body.1.weight", "body.1.bias"}
SIZES = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


class Wrapped(Toy):
    def __init__(self, model):
        super().__init__()
        del self.body, self.head
        self.model = model

    def training_step(self, batch, batch_idx):
        return self.model(input_ids=batch, labels=batch).loss


def bert():
    config = transformers.BertConfig(**SIZES, intermediate_size=8, num_labels=16)
    return transformers.BertForTokenClassification(config)


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES))


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=8))


def t5(tied=True):
    config = transformers.T5Config(**SIZES, d_ff=8, d_kv=4, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
    if not tied:
        model.lm_head = nn.Linear(8, 16, bias=False)
    return model


def without_gradient(trainer, module):
    return {name for name, weight in module.named_parameters() if weight.grad is None}


def frozen_by_step(module, *callbacks, data=None, resume=None, **options):
    record = BeforeStep(without_gradient)
    trainer = quiet_trainer(*callbacks, record, **options)
    trainer.fit(module, data or batches(4), ckpt_path=resume)
    return record.seen


def fixed(module):
    return {name for name, weight in module.named_parameters() if not weight.requires_grad}


@pytest.mark.parametrize(
    ("epochs", "count", "accumulate", "steps"),
    [(0.5, 100, 1, 50), (0.07, 100, 1, 7), (1, 5, 2, 3), (1.5, 5, 2, 5), (0, 5, 1, 0)],
)
def test_thaw_step(epochs, count, accumulate, steps):
    seen = frozen_by_step(
        Toy(),
        FreezeEmbeddings(epochs),
        data=batches(count),
        accumulate_grad_batches=accumulate,
        max_steps=steps + 2,
    )
    assert seen == [TABLE] * steps + [set()] * 2


def test_equals_a_plain_loop_so_frozen_weights_do_not_decay():
    optimizer = partial(torch.optim.AdamW, lr=0.1, weight_decay=0.5)
    module, plain = Toy(optimizer), Toy(optimizer)
    module.training_step(torch.tensor([1]), 0).backward()  # a gradient left from earlier
    quiet_trainer(FreezeBackbone("body", 0.5), max_epochs=1).fit(module, batches(4))

    stepper = plain.configure_optimizers()
    for step, batch in enumerate(batches(4)):
        plain.training_step(batch, step).backward()
        if step < 2:
            plain.body.zero_grad()
        stepper.step()
        stepper.zero_grad()
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_frozen_backbone_is_not_in_the_backward_graph():
    module, in_graph = Toy(), []
    module.body.register_forward_hook(lambda _, __, output: in_graph.append(output.requires_grad))
    frozen_by_step(module, FreezeBackbone("body", 0.5), max_epochs=1)
    assert in_graph == [False, False, True, True]


@pytest.mark.parametrize(
    ("model", "tables", "tied"),
    [
        (bert, ["position_embeddings", "token_type_embeddings", "word_embeddings"], False),
        (gpt2, ["wpe", "wte"], True),
        (t5, ["relative_attention_bias", "relative_attention_bias", "shared"], True),
        (llama, ["embed_tokens"], False),
    ],
)
def test_embeddings_are_found_and_reported(model, tables, tied, caplog):
    with caplog.at_level(logging.INFO, "relit"):
        frozen, thawed = frozen_by_step(Wrapped(model()), FreezeEmbeddings(0.25), max_steps=2)
    assert sorted(name.split(".")[-2] for name in frozen) == tables
    assert not thawed
    assert all(name.removesuffix(".weight") in caplog.text for name in frozen)
    assert ("tied to them: model.lm_head.weight" in caplog.text) == tied
    assert "until step 1" in caplog.text and "thawed after step 1" in caplog.text


def test_declared_input_embeddings_need_not_be_tables():
    module = Toy()
    module.body.get_input_embeddings = lambda: module.body[1]
    assert frozen_by_step(module, FreezeEmbeddings(), max_steps=1) == [BODY]


@pytest.mark.parametrize(
    ("model", "backbone", "training"),
    [
        (bert, None, {"classifier"}),
        (llama, None, {"lm_head"}),
        (partial(t5, tied=False), None, {"lm_head"}),
        (t5, "encoder", {"decoder"}),
        (t5, "model.encoder", {"decoder"}),
        (gpt2, "transformer.h", {"transformer"}),
    ],
)
def test_backbones_are_found(model, backbone, training):
    module = Wrapped(model())
    [frozen] = frozen_by_step(module, FreezeBackbone(backbone), max_steps=1)
    assert frozen
    assert {n.split(".")[1] for n, _ in module.named_parameters() if n not in frozen} == training


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("table", "body", "expected"),
    [
        (0.75, 0.25, [BODY, TABLE, TABLE, set()]),
        (0.25, 0.75, [BODY, BODY, BODY, set()]),
        (0.5, 0.5, [BODY, BODY, set(), set()]),
    ],
)
def test_callbacks_compose(order, table, body, expected):
    callbacks = [FreezeEmbeddings(table), FreezeBackbone("body", body)][::order]
    assert frozen_by_step(Toy(), *callbacks, max_epochs=1) == expected


def test_weights_that_the_user_fixed_stay_fixed():
    class FixesLate(Toy):
        def on_train_start(self):
            self.body[1].weight.requires_grad_(False)

    module = FixesLate()
    module.body[1].bias.requires_grad_(False)
    seen = frozen_by_step(module, FreezeBackbone("body", 0.25), max_steps=2)
    assert seen == [BODY, BODY - TABLE]
    assert fixed(module) == BODY - TABLE


def test_flags_are_put_back_when_fit_ends_or_is_cut_short():
    module, callbacks = Toy(), [FreezeEmbeddings(), FreezeBackbone("body")]
    assert frozen_by_step(module, *callbacks, max_steps=1) == [BODY]
    assert not fixed(module)
    with pytest.raises(SystemExit):
        frozen_by_step(module, *callbacks, BeforeStep(lambda *_: sys.exit(75)), max_steps=1)
    assert not fixed(module)


def test_resume_on_each_side_of_the_thaw(tmp_path):
    save = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    whole = frozen_by_step(
        Toy(), FreezeEmbeddings(1.5), save, max_steps=8, enable_checkpointing=True
    )
    assert whole == [TABLE] * 6 + [set()] * 2
    for step in range(1, 8):
        path = tmp_path / f"step={step}.ckpt"
        seen = frozen_by_step(Toy(), FreezeEmbeddings(1.5), max_steps=8, resume=path)
        assert seen == whole[step:]


def test_manual_optimisation_freezes_for_whole_epochs():
    seen = frozen_by_step(Manual(), FreezeEmbeddings(), data=batches(2), max_epochs=2)
    assert seen == [TABLE] * 4 + [set()] * 4


def test_data_without_a_length_freezes_for_whole_epochs():
    data = unsized_batches(2)
    seen = frozen_by_step(Toy(), FreezeEmbeddings(), data=data, max_epochs=2)
    assert seen == [TABLE, TABLE, set(), set()]
    with pytest.raises(RelitError, match="give a whole number"):
        frozen_by_step(Toy(), FreezeEmbeddings(0.5), data=data, max_epochs=2)


@pytest.mark.parametrize(
    ("make", "callbacks", "message"),
    [
        (lambda: Wrapped(nn.Linear(1, 1)), [FreezeEmbeddings()], "no nn.Embedding"),
        (Toy, [FreezeBackbone()], "no transformers model.*body, head"),
        (Toy, [FreezeBackbone("bod")], "no submodule 'bod'.*body, head"),
        (Toy, [FreezeBackbone("body"), FreezeBackbone("head")], "nothing is left to train"),
        (lambda: Wrapped(gpt2()), [FreezeBackbone()], "nothing is left to train.*tied"),
        (lambda: Wrapped(t5()), [FreezeBackbone()], "nothing is left to train.*tied"),
    ],
)
def test_mistakes_are_explained(make, callbacks, message):
    module = make()
    with pytest.raises(RelitError, match=message):
        frozen_by_step(module, *callbacks, max_steps=1)
    assert not fixed(module)


def test_bad_lengths_and_already_fixed_modules_are_explained():
    with pytest.raises(RelitError, match="freeze_epochs is -1"):
        FreezeEmbeddings(-1)
    module = Toy()
    module.body.requires_grad_(False)
    with pytest.raises(RelitError, match="no trainable weights"):
        frozen_by_step(module, FreezeEmbeddings(), max_steps=1)


class SaveWeights(Callback):
    """Saves this rank's weights as they stood after each micro-batch."""

    def __init__(self, folder):
        self.folder, self.history = folder, []

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.history.append({k: v.clone() for k, v in pl_module.state_dict().items()})
        torch.save(self.history, self.folder / f"{trainer.global_rank}.pt")


class Sharded(Toy):
    def train_dataloader(self):
        return DataLoader(batches(16).dataset[self.global_rank :: 2])


def fit_on_two_ranks(folder, **ddp):
    folder.mkdir()
    strategy = DDPStrategy(start_method="fork", process_group_backend="gloo", **ddp)
    callbacks = FreezeEmbeddings(0.5), FreezeBackbone("body", 0.25), SaveWeights(folder)
    options = {"devices": 2, "max_epochs": 1, "accumulate_grad_batches": 2}
    trainer = quiet_trainer(*callbacks, strategy=strategy, use_distributed_sampler=False, **options)
    trainer.fit(Sharded())


@pytest.mark.slow
def test_two_ranks_stay_unchanged_then_change_together(tmp_path):
    # Ranks fork from a fresh interpreter, which pays for the imports once.
    command = [sys.executable, "-m", "tests.callbacks.test_freeze", tmp_path]
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, cwd=ROOT, env=os.environ | loopback, check=True, timeout=300)

    single = Toy()
    start = {name: weight.clone() for name, weight in single.state_dict().items()}
    callbacks = FreezeEmbeddings(0.5), FreezeBackbone("body", 0.25)
    quiet_trainer(*callbacks, max_epochs=1, accumulate_grad_batches=4).fit(single, batches(16))
    for run in ("copies", "views"):
        first, second = (torch.load(tmp_path / run / f"{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        unchanged = [{k for k in start if torch.equal(start[k], step[k])} for step in first[1::2]]
        assert unchanged == [BODY, TABLE, set(), set()]
        torch.testing.assert_close(first[-1], single.state_dict(), rtol=0, atol=1e-6)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    fit_on_two_ranks(root / "copies", find_unused_parameters=True)
    fit_on_two_ranks(root / "views", find_unused_parameters=True, gradient_as_bucket_view=True)
    with pytest.raises(Exception, match=r"RelitError.*find_unused_parameters=True"):
        fit_on_two_ranks(root / "refused")
