"""Every way of loading a checkpoint notices a flipped bit."""

import io
import random

import pytest
import torch

from relit.callbacks import Requeue
from relit.datamodules import CausalLMDataModule
from relit.lit_modules import CausalLMModule
from relit.run import checkpoints
from relit.runtime.errors import RelitError
from tests.support import processes, tiny_causal, tiny_qa
from tests.support.own_module import Noisy, Regressor
from tests.support.toy_module import quiet_trainer


def flip_a_weight(path):
    weight = next(iter(torch.load(path)["state_dict"].values()))
    content = bytearray(path.read_bytes())
    content[content.index(weight.numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.slow
def test_no_flipped_bit_gives_other_values(tmp_path):
    path, weight = tmp_path / "one.ckpt", torch.arange(40.0)
    torch.save({"state_dict": {"weight": weight}, "global_step": 7}, path)
    whole, rng, refused = path.read_bytes(), random.Random(0), 0
    for position in range(len(whole)):
        content = bytearray(whole)
        content[position] ^= 1 << rng.randrange(8)
        path.write_bytes(content)
        try:
            checkpoint = checkpoints.read(path, lazy=position % 2 == 0)
        except RelitError:
            refused += 1
        else:  # The bit was padding, or a field that nothing reads.
            assert checkpoint["global_step"] == 7
            assert torch.equal(checkpoint["state_dict"]["weight"], weight)
    assert refused > weight.nbytes


def test_an_outline_has_shapes_and_an_open_file_is_read(tmp_path):
    path = tmp_path / "one.ckpt"
    torch.save({"state_dict": {"weight": torch.arange(6.0).view(2, 3)}}, path)
    assert checkpoints.read(io.BytesIO(path.read_bytes()))["state_dict"]["weight"].sum() == 15
    flip_a_weight(path)
    outline = checkpoints.read_outline(path)["state_dict"]["weight"]
    assert outline.is_meta and outline.shape == (2, 3)


@pytest.mark.parametrize("call", ["fit", "validate", "test"])
def test_lightnings_ckpt_path_is_checked(call, tmp_path):
    loader = torch.utils.data.DataLoader(Noisy(4), batch_size=2)
    first = quiet_trainer(Requeue(), default_root_dir=tmp_path / "first", max_epochs=1)
    first.fit(Regressor(plateau=False), loader)
    (path,) = (tmp_path / "first").rglob("*.ckpt")
    flip_a_weight(path)
    second = quiet_trainer(Requeue(), default_root_dir=tmp_path / "second", max_epochs=2)
    with pytest.raises(RelitError, match=f"{path.name} is damaged"):
        getattr(second, call)(Regressor(plateau=False), loader, ckpt_path=path)


def test_a_relit_module_checks_with_no_callback(tmp_path):
    path, data = tmp_path / "one.ckpt", CausalLMDataModule(val=[{"text": "red green"}])
    trainer = quiet_trainer(default_root_dir=tmp_path)
    trainer.validate(tiny_causal.module(), data, verbose=False)
    trainer.save_checkpoint(path)
    flip_a_weight(path)
    with pytest.raises(RelitError, match="is damaged"):
        CausalLMModule.load_from_checkpoint(path)
    with pytest.raises(RelitError, match="is damaged"):
        trainer.validate(tiny_causal.module(), data, ckpt_path=path)


@pytest.mark.slow
def test_the_command_uses_no_damaged_best(tmp_path):
    saver = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "eval_loss"}}
    config = tiny_qa.write_config(tmp_path, trainer={"callbacks": [saver], "max_epochs": 1})
    processes.relit("fit", *config)
    (best,) = tmp_path.glob("run/checkpoints/epoch*.ckpt")
    flip_a_weight(best)
    for command, option in (("validate", f"--ckpt_path={best}"), ("fit", "--load_best=true")):
        assert f"{best.name} is damaged" in processes.relit(command, *config, option, code=1)
