"""What cannot be sharded is refused before training, with a remedy."""

import os
import signal

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.utils.data import DataLoader

import relit
from relit import RelitError
from relit.callbacks import Requeue
from relit.datamodules import CausalLMDataModule, ResumableLoader
from relit.models.sharding.layers import find_layers
from relit.run.store.tensors import is_sharded
from relit.strategies import ShardedStrategy
from relit.strategies.refusals import refuse_unexportable, refuse_unresumable
from tests.sharding.cases import LLAMA, TEXTS, Own, gathered_weights
from tests.support import processes, tiny_causal
from tests.support.resuming import SignalAt
from tests.support.toy_module import Manual, Toy, batches, quiet_trainer


def test_layers_are_the_named_ones_or_else_those_that_the_network_declares():
    own, llama = Own(), tiny_causal.module(LLAMA)
    assert find_layers(own, None) == list(own.blocks)
    assert find_layers(llama, None) == list(llama.model.model.layers)
    assert find_layers(llama, ["LlamaMLP"]) == [layer.mlp for layer in llama.model.model.layers]


def test_a_module_without_usable_layers_is_told_what_to_name():
    with pytest.raises(RelitError, match=r"no layers to shard in Toy.*layers=\['Block'\]"):
        find_layers(Toy(), None)
    with pytest.raises(RelitError, match=r"no layer of the class Blok; those .* are Block, Emb"):
        find_layers(Own(), ["Blok"])
    (module := Own()).temperature = nn.Parameter(torch.ones(()))
    with pytest.raises(RelitError, match="temperature is a scalar"):
        find_layers(module, None)


def test_lightnings_sharding_strategies_are_refused_only_where_they_would_fail():
    for strategy in ("fsdp", "deepspeed_stage_3", FSDPStrategy(), ModelParallelStrategy()):
        with pytest.raises(RelitError, match=r"cannot be exported; use .*ShardedStrategy"):
            refuse_unexportable(strategy, ranks=2)
    for strategy in (FSDPStrategy(state_dict_type="sharded"), ModelParallelStrategy()):
        with pytest.raises(RelitError, match="as a folder, which Requeue cannot resume"):
            refuse_unresumable(strategy)
    for strategy in ("auto", "ddp", ShardedStrategy(), FSDPStrategy(sharding_strategy="NO_SHARD")):
        refuse_unexportable(strategy, ranks=2)
    refuse_unexportable("fsdp", ranks=1)
    refuse_unresumable(FSDPStrategy())


def error_of(call, *arguments):
    with pytest.raises(RelitError) as caught:
        call(*arguments)
    return str(caught.value)


def sharded(*callbacks, layers=None, **options):
    layout = processes.layout() | {"strategy": ShardedStrategy(layers)}
    return quiet_trainer(*callbacks, **layout | {"max_steps": 1} | options)


class ShardsItself(Toy):
    def configure_model(self):
        for part in (self.body, self.head):
            torch.distributed.fsdp.fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def train_dataloader(self):
        return ResumableLoader(batches(16).dataset)

    def val_dataloader(self):
        return batches(4)

    def validation_step(self, batch, batch_idx):
        self.validated_at = self.global_step


def model_parallel(folder, *callbacks, as_folders):
    strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=as_folders)
    callbacks = Requeue(every_n_steps=2), *callbacks
    options = {"max_steps": 5, "val_check_interval": 5, "num_sanity_val_steps": 0}
    return sharded(*callbacks, strategy=strategy, default_root_dir=folder, **options)


class SignalInValidation(Callback):
    def on_validation_start(self, trainer, pl_module):
        os.kill(os.getpid(), signal.SIGUSR1)


def resume_model_parallel(folder):
    model_parallel(folder / "unbroken", as_folders=False).fit(unbroken := ShardsItself())
    with pytest.raises(SystemExit):
        model_parallel(folder / "run", SignalAt(step=3), as_folders=False).fit(ShardsItself())
    callbacks = (watch := SignalAt()), SignalInValidation()
    with pytest.raises(SystemExit):
        model_parallel(folder / "run", *callbacks, as_folders=False).fit(ShardsItself())
    assert watch.batches == [(0, 3), (0, 4)]
    model_parallel(folder / "run", as_folders=False).fit(resumed := ShardsItself())
    assert resumed.validated_at == unbroken.validated_at == 5
    torch.testing.assert_close(*map(gathered_weights, (resumed, unbroken)), rtol=0, atol=0)


class FailsToDraw(Callback):
    """A picture's error is only a warning, and the run goes on."""

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        with torch.no_grad(), pytest.raises(RuntimeError, match="cannot be multiplied"):
            trainer.strategy._run_on_first_batch(self.draw(pl_module), batch)
        assert all(map(is_sharded, pl_module.parameters()))

    def draw(self, module):
        return lambda batch: module.blocks[0](torch.zeros(2, 7), batch == 1)


def muon(weights):
    return torch.optim.Muon([weight for weight in weights if weight.dim() == 2])


def misuse(folder):
    errors = [
        error_of(sharded(layers=["Linear"]).fit, Manual(), batches(4)),
        error_of(sharded(precision="16-true").fit, Own()),
        error_of(sharded(StochasticWeightAveraging(0.1), max_epochs=2).fit, Own()),
        error_of(sharded(layers=["Linear"]).fit, Toy(torch.optim.LBFGS), batches(4)),
        error_of(sharded(layers=["Linear"]).fit, Toy(torch.optim.Adafactor), batches(4)),
        error_of(sharded(layers=["Linear"]).fit, Toy(muon), batches(4)),
    ]
    trainer, module = sharded(), tiny_causal.module(LLAMA)
    expected = module.generate(["red green"], max_new_tokens=3)
    module.lr = 0.0
    trainer.fit(module, CausalLMDataModule(TEXTS, cache_dir=folder))
    errors.append(error_of(module.generate, ["red green"]))
    errors.append(error_of(module.model, torch.tensor([[2, 3]])))
    with trainer.strategy.whole_model():
        assert module.generate(["red green"], max_new_tokens=3) == expected
    uneven = DataLoader(torch.arange(4 + trainer.global_rank))
    errors.append(error_of(sharded(use_distributed_sampler=False).validate, Own(), uneven))

    errors.append(error_of(model_parallel(folder / "a", as_folders=True).fit, ShardsItself()))
    errors.append(error_of(relit.fit, model_parallel(folder, as_folders=False), ShardsItself()))
    resume_model_parallel(folder)
    (module := Own()).example_input_array = torch.arange(3)
    module.forward = module.loss
    sharded(FailsToDraw(), max_steps=2, enable_model_summary=True).fit(module)
    return errors


@pytest.mark.slow
def test_misuse_on_real_ranks_is_an_error_on_each_and_never_a_hang(tmp_path):
    expected = ["needs automatic optimisation", "precision 16-true", "Averaging needs whole"]
    expected += ["LBFGS needs whole", "Adafactor needs whole", "Muon needs whole"]
    expected += ["cannot generate; have every rank", "only within the trainer"]
    expected += ["different numbers of batches", "Requeue cannot resume", "cannot be exported"]
    for errors in processes.run(misuse, tmp_path, ranks=2):
        for error, words in zip(errors, expected, strict=True):
            assert words in error
