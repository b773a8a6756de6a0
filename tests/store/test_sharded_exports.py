"""A sharded run's export equals a plain one's, though rank zero holds only a piece at a time."""

import json
import weakref
from unittest import mock

import peft
import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import relit
from relit.datamodules import ResumableLoader
from relit.lit_modules import CausalLMModule
from relit.models import saving
from relit.models.pixel.vit_mae import export_vit_mae
from relit.models.sharding import stand_in
from relit.models.sharding.deferred import computed, deferring, values_of
from relit.run.export import export, export_adapter, exports_adapter
from relit.strategies.refusals import refuse_unshardable
from relit.workflow import exporting
from tests.store import runs
from tests.support import processes, tiny_causal, tiny_lora, tiny_pixels
from tests.support.toy_module import Toy

LLAMA = runs.LLAMA | {"num_hidden_layers": 4}
BASES = {
    "llama": LLAMA,
    # These two have other names and shapes on disk than in memory.
    "mixtral": LLAMA | {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 1},
    "neox": LLAMA | {"model_type": "gpt_neox", "tie_word_embeddings": False},
}
SMALL_FILES = mock.patch.object(saving, "_LEAST_BYTES", 0)


class Own(Toy):
    _no_split_modules = ("Linear",)

    def __init__(self):
        super().__init__()
        self.again = self.body[0]

    def train_dataloader(self):
        return ResumableLoader(torch.arange(16), 2)


def causal(source, **options):
    return CausalLMModule(source, tokenizer=tiny_causal.tokenizer(), lr=1e-2, **options)


def wrapped_by_peft(folder):
    base = AutoModelForCausalLM.from_pretrained(folder / "llama")
    return causal(peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2)))


CASES = {
    "mixtral": lambda folder: causal(str(folder / "mixtral")),
    "neox": lambda folder: causal(str(folder / "neox")),
    "lora": lambda folder: causal(str(folder / "llama"), lora=tiny_lora.LORA),
    "peft": wrapped_by_peft,
    "own": lambda folder: Own(),
}


class PlainExport(Callback):
    """Has torch gather the trained weights into an unsharded twin, and exports that."""

    def __init__(self, twin, folder):
        self.twin, self.folder = twin, folder

    def on_train_end(self, trainer, module):
        for name, weight in module.named_parameters():
            self.twin.get_parameter(name).data = weight.full_tensor().detach().clone()
        if trainer.is_global_zero:
            export(self.twin, self.folder / "model")
            if exports_adapter(self.twin):
                export_adapter(self.twin, self.folder / "adapter")


class Held:
    """Follows the bytes that deferred tensors have given out and that are still alive."""

    def __init__(self):
        self.now = self.most = 0

    def computed(self, outline, make):
        def counted(rows):
            values = make(rows).clone()
            self.add(values.nbytes)
            weakref.finalize(values.untyped_storage(), self.add, -values.nbytes)
            return values

        return computed(outline, counted)

    def add(self, size):
        self.now += size
        self.most = max(self.most, self.now)


def fit_all(folder):
    """For each case, the greatest share of the weights that was in memory for the export."""
    shares = {}
    for name, build in CASES.items():
        plain, held = PlainExport(build(folder), folder / f"plain {name}"), Held()
        trainer = runs.trainer_for(folder / f"run {name}", plain, max_steps=2, limit_val_batches=0)
        with trainer.init_module():
            module = build(folder)
        with SMALL_FILES, mock.patch.object(stand_in, "computed", held.computed):
            relit.fit(trainer, module, None if name == "own" else runs.data_for(trainer))
        shares[name] = held.most / sum(weight.nbytes for weight in plain.twin.parameters())
    return shares


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for name, config in BASES.items():
        tiny_lora.save_base(folder / name, config)
    return folder, processes.run(fit_all, folder, ranks=2)[0]


def assert_same_weights(*folders):
    one, other = (
        {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
        for folder in folders
    )
    assert one
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_equals_the_plain_export(name, exported, tmp_path):
    folder, shares = exported
    run, plain = folder / f"run {name}", folder / f"plain {name}"
    for kind in plain.iterdir():
        assert_same_weights(run / kind.name, kind)
    assert 0 < shares[name] < (0.8 if name == "own" else 0.35)
    if name in ("peft", "own"):
        return
    loaded = [AutoModelForCausalLM.from_pretrained(one / "model") for one in (run, plain)]
    torch.testing.assert_close(*(one.state_dict() for one in loaded), rtol=0, atol=0)
    index = json.loads((run / "model/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) == 5

    with SMALL_FILES:
        exporting.main([str(run), str(tmp_path)])
    for path in (run / "model").iterdir():
        assert path.read_bytes() == (tmp_path / path.name).read_bytes(), path


def test_a_vit_mae_is_converted_a_piece_at_a_time(tmp_path):
    sizes = {"image_height": 32, "image_width": 32, "num_hidden_layers": 4}
    network, held = tiny_pixels.mae(sizes | {"embedding_layer_norm": False}).model, Held()
    lazy = stand_in.with_weights(network, lambda w: held.computed(w, w.detach().__getitem__))
    export_vit_mae(network, tmp_path / "plain")
    with SMALL_FILES:
        export_vit_mae(lazy, tmp_path / "lazy")
    assert_same_weights(tmp_path / "plain", tmp_path / "lazy")
    assert len(list(tmp_path.glob("lazy/*.safetensors"))) > 1
    assert held.now < sum(weight.nbytes for weight in network.parameters()) / 2


def test_a_large_deferred_matrix_gets_the_values_that_it_would_have_had():
    def build():
        torch.manual_seed(0)
        return [torch.nn.Linear(300, 301).weight for _ in range(2)]

    with deferring():
        weights = build()
    torch.testing.assert_close([values_of(one) for one in weights], build(), rtol=0, atol=0)


def test_an_address_for_sharded_checkpoints_is_refused_before_training(tmp_path):
    saver = ModelCheckpoint("memory://checkpoints")
    trainer = runs.trainer_for(tmp_path, saver, enable_checkpointing=True)
    trainer.state.fn = "fit"
    with pytest.raises(relit.RelitError, match="needs a local or mounted folder, not memory://"):
        refuse_unshardable(trainer, Own(), "32-true")


def test_a_plugin_that_sharded_saves_would_pass_by_is_refused(tmp_path):
    trainer = runs.trainer_for(tmp_path, plugins=[AsyncCheckpointIO()])
    with pytest.raises(relit.RelitError, match="would never call AsyncCheckpointIO"):
        refuse_unshardable(trainer, Own(), "32-true")
