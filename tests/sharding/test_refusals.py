"""What cannot be sharded is refused before training, with a remedy."""

import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.utils.data import DataLoader

import relit
from relit import RelitError
from relit.callbacks import Requeue
from relit.datamodules import CausalLMDataModule
from relit.models.sharding.layers import find_layers
from relit.strategies import ShardedStrategy
from relit.strategies.refusals import refuse_unexportable, refuse_unresumable
from tests.sharding.cases import LLAMA, TEXTS, Own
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
            refuse_unexportable(strategy)
    for strategy in (FSDPStrategy(state_dict_type="sharded"), ModelParallelStrategy()):
        with pytest.raises(RelitError, match="as a folder, which Requeue cannot resume"):
            refuse_unresumable(strategy)
    for strategy in ("auto", "ddp", ShardedStrategy()):
        refuse_unexportable(strategy)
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
        return batches(16)


def model_parallel(folder, *callbacks, as_folders):
    strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=as_folders)
    callbacks = Requeue(every_n_steps=2), *callbacks
    return sharded(*callbacks, strategy=strategy, max_steps=5, default_root_dir=folder)


def misuse(folder):
    errors = [
        error_of(sharded(layers=["Linear"]).fit, Manual(), batches(4)),
        error_of(sharded(precision="16-true").fit, Own()),
        error_of(sharded(StochasticWeightAveraging(0.1), max_epochs=2).fit, Own()),
        error_of(sharded(layers=["Linear"]).fit, Toy(torch.optim.LBFGS), batches(4)),
        error_of(sharded(layers=["Linear"]).fit, Toy(torch.optim.Adafactor), batches(4)),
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
    with pytest.raises(SystemExit):
        model_parallel(folder / "b", SignalAt(step=3), as_folders=False).fit(ShardsItself())
    model_parallel(folder / "b", watch := SignalAt(), as_folders=False).fit(ShardsItself())
    assert watch.batches == [(0, 3), (0, 4)]
    return errors


@pytest.mark.slow
def test_misuse_on_real_ranks_is_an_error_on_each_and_never_a_hang(tmp_path):
    expected = ["needs automatic optimisation", "precision 16-true", "Averaging needs whole"]
    expected += ["LBFGS needs whole", "Adafactor needs whole"]
    expected += ["cannot generate; have every rank", "only within the trainer"]
    expected += ["different numbers of batches", "Requeue cannot resume", "cannot be exported"]
    for errors in processes.run(misuse, tmp_path, ranks=2):
        for error, words in zip(errors, expected, strict=True):
            assert words in error
