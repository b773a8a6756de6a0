"""The savings around a training step, none of which a user's hooks may notice."""

import inspect

import pytest
import torch
from lightning import Callback, LightningModule

from relit.lit_modules import QAModule
from tests.lit_modules.test_exact_steps import data, network
from tests.support.toy_module import quiet_trainer


def has_gradients(module):
    return any(weight.grad is not None for weight in module.parameters())


class Watched(QAModule):
    def loss_terms(self, batch):
        self.seen.append(has_gradients(self))
        return super().loss_terms(batch)


class Reader(Callback):
    def on_before_zero_grad(self, trainer, module, optimizer):
        pass


class OwnAdam(torch.optim.Adam):
    def zero_grad(self, set_to_none=False):
        super().zero_grad(set_to_none)


@pytest.mark.parametrize(
    ("callbacks", "optimizer", "kept"),
    [([], None, False), ([Reader()], None, True), ([], OwnAdam, True)],
)
def test_forward_runs_without_the_last_steps_gradients_unless_they_are_awaited(
    callbacks, optimizer, kept
):
    module = Watched(network(), optimizer=optimizer)
    module.seen = []
    trainer = quiet_trainer(*callbacks, max_steps=2, accumulate_grad_batches=2)
    trainer.fit(module, data(batch_size=2))
    assert module.seen == [False, True, kept, True]


@pytest.mark.parametrize("hook", ["on_train_batch_start", "training_step"])
def test_a_users_own_step_can_read_the_last_steps_gradients(hook):
    def own(module, batch, batch_idx):
        result = getattr(QAModule, hook)(module, batch, batch_idx)
        seen.append(has_gradients(module))
        return result

    seen, kind = [], type("Own", (QAModule,), {hook: own})
    quiet_trainer(max_steps=2).fit(kind(network()), data(batch_size=2))
    assert seen == [False, True]


def test_a_batch_moves_as_lightning_would_move_it():
    one = torch.ones(1)
    batch = {"n": [1], "ids": one, "mixed": [1, one], "counts": {"a": 1}, "deep": {"b": [one]}}
    moved, expected = (
        module._apply_batch_transfer_handler(batch, torch.device("meta"), 0)
        for module in (QAModule(network()), LightningModule())
    )
    assert repr(moved) == repr(expected) and repr(moved).count("meta") == 3
    assert batch["ids"] is one


@pytest.mark.parametrize("owner", [0, 1])
def test_a_users_own_transfer_gets_the_whole_batch(owner):
    parts, seen = (QAModule(network()), data()), []

    class Own(type(parts[owner])):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            seen.append(batch)
            return batch

    parts[owner].__class__ = Own
    quiet_trainer(max_steps=1).fit(*parts)
    assert {"input_ids", "lengths", "counts"} <= seen[0].keys()


class ClippedByLightning(QAModule):
    configure_gradient_clipping = LightningModule.configure_gradient_clipping


@pytest.mark.parametrize("algorithm", [None, "value"])
def test_clipping_gives_lightnings_very_weights(algorithm):
    def weights(kind, most):
        module = kind(network(), lr=0.1, optimizer=torch.optim.SGD)
        clipping = {"gradient_clip_val": most, "gradient_clip_algorithm": algorithm}
        quiet_trainer(max_steps=2, **clipping).fit(module, data())
        return torch.nn.utils.parameters_to_vector(module.parameters())

    clipped = weights(QAModule, 0.05)
    assert torch.equal(clipped, weights(ClippedByLightning, 0.05))
    assert not torch.equal(clipped, weights(QAModule, None))


def test_remembered_signatures_are_the_true_ones():
    module = QAModule(network("distilbert"))
    quiet_trainer(max_steps=1).fit(module, data("distilbert"))
    layer = module.model.distilbert.transformer.layer[0].ffn
    for method in (layer.ff_chunk, module.training_step):
        code = method.__code__
        assert "__signature__" in vars(method)
        assert (*inspect.signature(method).parameters,) == code.co_varnames[1 : code.co_argcount]
