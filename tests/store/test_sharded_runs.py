"""Sharded checkpoints with real ranks: accidents, damage, other layouts and one-process readers."""

import json
import shutil
import signal

import pytest
import torch
from lightning import Callback
from safetensors.torch import load_file

from relit import RelitError
from relit.callbacks.resume.checkpoint_files import newest_whole
from relit.lit_modules import CausalLMModule
from relit.run import checkpoints
from relit.run.directory import RunDirectory
from relit.run.starting_over import move_aside
from relit.run.store.tensors import is_sharded, with_tensors
from relit.workflow import exporting
from tests.store import runs
from tests.support import processes, tiny_causal
from tests.support.resuming import SignalAt, run_state
from tests.support.toy_module import Toy

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("sharded") / "run"
    processes.run(runs.fit, run, ranks=2)
    return run


def resume_file(run, step):
    return checkpoints.resume_path(run / "checkpoints", step)


def part_files(run, step):
    return sorted(run.glob(f"checkpoints/resume-{step:08}.*.parts/*"))


def saved_steps(run):
    return sorted(map(checkpoints.step_of, checkpoints.resume_checkpoints(run / "checkpoints")))


def trained_state(path):
    saved = checkpoints.read(path, lazy=False)
    return {"weights": saved["state_dict"], "optimizer": saved["optimizer_states"][0]["state"]}


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_signals_kills_in_mid_save_and_a_full_disk_change_nothing(unbroken, tmp_path):
    run = tmp_path / "run"

    def start(*callbacks, accident=None):
        return processes.Job(runs.fit, run, callbacks, (), accident, ranks=2).wait()

    assert start(SignalAt(step=3, rank=1))[0].code == 75
    assert saved_steps(run) == [2, 3]

    assert start(accident=runs.killed_in_a_part)[1].code == -signal.SIGKILL
    assert saved_steps(run) == [2, 3] and list(run.glob("checkpoints/.*.partial/part-00001*"))
    assert json.loads((run / "progress.json").read_text())["saved_step"] == 3

    assert start(accident=runs.killed_before_the_commit)[0].code == -signal.SIGKILL
    assert saved_steps(run) == [2, 3, 4] and len(part_files(run, 6)) == 2

    for outcome in start(accident=runs.disk_full_on_rank_one):
        assert outcome.code == 1 and "00006.ckpt: No space left on device" in outcome.output
    assert saved_steps(run) == [2, 3, 4]

    assert start(SignalAt(step=7, signal="SIGTERM"))[0].code == 75
    flip(part_files(run, 7)[1], -1)  # Only rank one reads this byte.
    last = start()[0]
    assert last.code == 0 and "part-00001.safetensors is damaged" in last.output
    assert "resuming at step 6" in last.output

    assert run_state(run) == run_state(unbroken)
    assert_same(*(trained_state(resume_file(one, 8)) for one in (run, unbroken)))
    # Nothing is left of the accidents but the checkpoint that was set aside.
    commits = [*run.glob("checkpoints/*.ckpt"), resume_file(run, 7).with_suffix(".damaged")]
    assert len(list((run / "checkpoints").iterdir())) == 2 * len(commits) == 10


class Restored(Callback):
    """Saves what the ranks hold after a resume, put together by torch and not by the store."""

    def __init__(self, path):
        self.path = path

    def on_train_start(self, trainer, module):
        state = {"weights": module.state_dict()}
        state["optimizer"] = trainer.optimizers[0].state_dict()["state"]
        state = with_tensors(state, lambda _, one: one.full_tensor() if is_sharded(one) else one)
        if trainer.is_global_zero:
            torch.save(state, self.path)


def test_a_run_goes_through_other_layouts_and_plain_and_back(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    for path in (run / "all_results.json", resume_file(run, 8), resume_file(run, 6)):
        path.unlink()
    legs = [(3, 1, {}, 3), (1, 1, {"is_sharded": False}, 0), (2, 2, {"within_nodes": True}, 1)]
    for step, (ranks, nodes, options, parts) in enumerate(legs, 4):
        saved = trained_state(resume_file(run, step))
        callbacks = [Restored(tmp_path / "restored.pt"), SignalAt(step=step + 1)]
        outcome = processes.Job(runs.fit, run, callbacks, options, ranks=ranks, nodes=nodes).wait()
        assert outcome[0].code == 75, outcome[0].output
        assert_same(torch.load(tmp_path / "restored.pt", weights_only=True), saved)
        assert len(part_files(run, step + 1)) == parts
    runs.fit(run, options={"is_sharded": False})
    ends = (trained_state(resume_file(one, 8)) for one in (run, unbroken))
    torch.testing.assert_close(*ends, rtol=0, atol=1e-5)


def test_each_rank_wrote_its_rows_and_the_commit_needs_no_unpickling(unbroken):
    commit = torch.load(resume_file(unbroken, 8), weights_only=True)
    assert commit["relit_format"] == 3 and all(w.is_meta for w in commit["state_dict"].values())
    halves = [load_file(path) for path in part_files(unbroken, 8)]
    exported = load_file(unbroken / "epochs/2/model.safetensors")
    for name, weight in exported.items():
        assert_same([half[f"state_dict/model.{name}"] for half in halves], list(weight.chunk(2)))
    assert len(halves[0]) == 3 * len(exported)  # The tied head is stored once.


def test_one_process_opens_it(unbroken, tmp_path):
    best = unbroken / "checkpoints/best.ckpt"
    exported = load_file(unbroken / "model/model.safetensors")
    assert_same(exported, load_file(unbroken / "epochs/1/model.safetensors"))
    for module in (CausalLMModule.load_from_checkpoint(best), CausalLMModule(str(best))):
        assert_same(dict(module.model.named_parameters()), exported)

    exporting.main([str(unbroken), str(tmp_path / "export")])
    for path in (unbroken / "model").iterdir():
        assert path.read_bytes() == (tmp_path / "export" / path.name).read_bytes()

    loss = json.loads((unbroken / "eval_results.json").read_text())["eval_loss"]
    stock = runs.trainer_for(tmp_path, is_sharded=False)
    scores = stock.validate(tiny_causal.module(runs.LLAMA), runs.data_for(stock), best, False)
    assert scores[0]["eval_loss"] == pytest.approx(loss, rel=1e-6)

    data = {"class_path": "CausalLMDataModule", "init_args": {"val": runs.TEXTS[:4]}}
    model = {"class_path": "CausalLMModule", "init_args": {"pretrained": runs.LLAMA}}
    config = {"model": model, "data": data, "trainer": {"default_root_dir": str(tmp_path / "cli")}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    processes.relit("validate", "--config", tmp_path / "config.yaml", "--ckpt_path", best)
    scores = json.loads((tmp_path / "cli/eval_results.json").read_text())
    assert scores["eval_loss"] == pytest.approx(loss, rel=1e-6)


def test_lightnings_own_loader_gets_no_weights_by_mistake(unbroken):
    commit, toy = torch.load(resume_file(unbroken, 8), weights_only=True), Toy()
    with pytest.raises(RuntimeError, match="meta tensor"):
        toy.body[0].load_state_dict(
            {"weight": commit["state_dict"]["model.lm_head.weight"][:16, :4]}
        )


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "first missing": lambda first, second: first.unlink(),
    "no folder": lambda first, second: shutil.rmtree(first.parent),
    "cut short": lambda first, second: second.write_bytes(second.read_bytes()[:-1]),
    "header": lambda first, second: flip(first, 20),
    "last byte": lambda first, second: flip(second, -1),
    "in the other's place": shutil.copy,
    "of another step": lambda first, _: shutil.copy(part_files(first.parents[2], 6)[0], first),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_part_is_refused_and_the_one_before_is_used(damage, unbroken, tmp_path, caplog):
    shutil.copytree(unbroken / "checkpoints", tmp_path / "checkpoints")
    DAMAGES[damage](*part_files(tmp_path, 8))
    with pytest.raises(RelitError, match=r"part-0000[01]\.safetensors (is missing|is damaged|has)"):
        checkpoints.read(resume_file(tmp_path, 8), lazy=False)
    assert newest_whole(tmp_path / "checkpoints") == resume_file(tmp_path, 6)
    assert "went back one checkpoint" in caplog.text


def test_a_run_that_was_copied_without_its_parts_does_not_start_again(unbroken, tmp_path):
    folder = tmp_path / "checkpoints"
    shutil.copytree(unbroken / "checkpoints", folder, ignore=shutil.ignore_patterns("*.parts"))
    with pytest.raises(RelitError, match=r"have no \.parts folders beside them"):
        newest_whole(folder)
    assert saved_steps(tmp_path) == saved_steps(unbroken)


def test_parts_stay_for_a_copy_and_move_when_a_run_starts_over(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    expected = trained_state(resume_file(run, 4))
    move_aside(RunDirectory(run))
    assert not (run / "checkpoints").exists()
    run /= "previous-1"
    kept = shutil.copy(resume_file(run, 4), run / "checkpoints/kept.ckpt")
    for step in (4, 6):
        checkpoints.remove(resume_file(run, step))
    assert_same(trained_state(kept), expected)
    assert not part_files(run, 6)


def test_a_users_copy_stays_whole_when_a_run_starts_over(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    kept = shutil.copy(run / "checkpoints/best.ckpt", run / "checkpoints/kept.ckpt")
    move_aside(RunDirectory(run))
    assert len(list((run / "checkpoints").iterdir())) == 2
    assert_same(trained_state(kept), trained_state(run / "previous-1/checkpoints/best.ckpt"))
