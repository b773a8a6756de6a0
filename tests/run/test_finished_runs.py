"""A finished run never passes its results off as another's, and never loses them to another's."""

import json
import shutil
from pathlib import Path

import pytest

from relit import RelitError
from relit.cli import RelitCLI
from tests.support import tiny_qa

pytestmark = pytest.mark.slow


def command(name, *options):
    RelitCLI([name, "--config=config.yaml", *options])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("sys.argv", ["relit"])
        tiny_qa.write_config(Path(), trainer={"max_steps": 4})
        command("fit", "--trainer.callbacks+=Requeue", "--trainer.callbacks.every_n_steps=2")
        shutil.copytree("run", "kept")
    return folder


@pytest.fixture
def in_place(folder, monkeypatch):
    """The data files are the very ones that the run read."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr("sys.argv", ["relit"])
    yield
    shutil.rmtree("run")
    shutil.copytree("kept", "run")


@pytest.fixture
def copied(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    monkeypatch.setattr("sys.argv", ["relit"])


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


def as_the_first_release_wrote_it():
    stored = json.loads(Path("run/run.json").read_text())
    kept = {name: stored[name] for name in ("limits", "load_best", "settings", "relit_format")}
    Path("run/run.json").write_text(json.dumps(kept))


@pytest.mark.parametrize(
    ("option", "shown"),
    [
        ("--data.batch_size=2", "global batch was 4 and is now 2"),
        ("--trainer.accumulate_grad_batches=2", "global batch was 4 and is now 8"),
        ("--trainer.limit_train_batches=1", "limit_train_batches was 1.0 and is now '4 examples'"),
    ],
)
def test_what_a_resume_would_refuse_is_refused(option, shown, in_place):
    with pytest.raises(RelitError, match=f"{shown}.*--start_over"):
        command("fit", option)


def test_the_rest_gets_a_warning(in_place, caplog):
    command("fit")
    assert not warnings_in(caplog) and "examples" not in caplog.text
    changes = {
        "--data.batch_size=2": "is finished",
        "--trainer.accumulate_grad_batches=2": "accumulate_grad_batches was 1 and is now 2",
        "--trainer.gradient_clip_val=2": "gradient_clip_val was None and is now 2",
        "--trainer.precision=bf16-mixed": "precision was '32-true' and is now 'bf16-mixed'",
        "--trainer.max_epochs=1": "max_epochs was 2 and is now 1",
        "--trainer.callbacks+=FreezeEmbeddings": "freezing was 'none' and is now 'FreezeEmbed",
        "--trainer.callbacks+=LRSchedule": "the schedule was 'none'",
        "--trainer.callbacks.warmup_steps=2": "is now 'LRSchedule(warmup_steps=2",
    }
    command("fit", *changes)
    assert [shown for shown in changes.values() if shown not in caplog.text] == []


@pytest.mark.parametrize("is_old", [False, True])
def test_edited_data_is_refused_but_copied_or_missing_data_is_not(is_old, copied, caplog):
    if is_old:
        as_the_first_release_wrote_it()
        with pytest.raises(RelitError, match="global batch was 4 and is now 2"):
            command("fit", "--data.batch_size=2")
    command("fit")
    assert ("data.test were changed or copied" in caplog.text) != is_old
    assert "data.train" not in caplog.text
    for split, count, shown in (("val", 5, "data.val.content"), ("train", 18, "data.content")):
        tiny_qa.write_jsonl(Path(f"{split}.jsonl"), tiny_qa.questions(count, seed=9))
        with pytest.raises(RelitError, match=f"{shown} was"):
            command("fit")
    for path in Path().glob("*.jsonl"):
        path.unlink()
    caplog.clear()
    command("fit")
    assert "is finished" in caplog.text and not warnings_in(caplog)


def own_results():
    paths = [*Path("run").glob("*_results.json"), *Path("run/eval").iterdir()]
    return {path: path.read_bytes() for path in paths}


def test_scores_of_other_data_weights_or_options_go_beside_the_runs_own(in_place, tmp_path):
    before, others = own_results(), []
    for language, count in (("de", 2), ("fr", 3)):
        (tmp_path / language).mkdir()
        others.append(
            tiny_qa.write_jsonl(tmp_path / language / "dev.jsonl", tiny_qa.questions(count))
        )
        command("validate", f"--data.val={others[-1]}")
    command("validate", "--ckpt_path=run/checkpoints/resume-00000002.ckpt")
    command("validate", "--trainer.limit_val_batches=1")
    assert own_results() == before
    answered = sorted(
        (folder.name[:-7], len(json.loads((folder / "eval/predictions.json").read_text())))
        for folder in Path("run").glob("eval-*")
        if (folder / "eval_results.json").exists()
    )
    expected = [("eval-dev", 2), ("eval-dev", 3), ("eval-val", 4), ("eval-val-resume-00000002", 5)]
    assert answered == expected

    command("validate", "--ckpt_path=last")
    assert len(list(Path("run").glob("eval-*"))) == 4 and own_results() != before
    command("fit", "--start_over", "--trainer.max_steps=1", "--data.test=null")
    assert len(list(Path("run/previous-1").glob("eval-*"))) == 4 and not any(
        Path("run").glob("eval-*")
    )
    for other, count in zip(others, (2, 3), strict=True):  # This run has no test results to keep.
        command("test", f"--data.test={other}")
        assert len(json.loads(Path("run/test/predictions.json").read_text())) == count
    assert "test_f1" in json.loads(Path("run/all_results.json").read_text())


@pytest.mark.parametrize("name", ["validate", "test", "predict"])
def test_a_users_predictions_are_refused_by_every_command(name, copied):
    mine = Path("other", {"validate": "eval"}.get(name, name), "predictions.json")
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    for refused in [name] + ["fit"] * (name != "predict"):
        with pytest.raises(RelitError, match=f"did not write {mine}"):
            command(refused, "--trainer.default_root_dir=other", "--data.predict=val.jsonl")
    assert mine.read_text() == "mine" and not Path("other/checkpoints").exists()
