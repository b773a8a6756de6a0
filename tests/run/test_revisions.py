"""Hub revisions, against the real client reading a made-up hub cache offline."""

import json
import shutil
from pathlib import Path

import datasets
import pytest
import yaml
from huggingface_hub import constants

import relit
from relit import RelitError
from relit.cli import RelitCLI
from relit.datamodules import CausalLMDataModule
from relit.datamodules.sources import files
from relit.lit_modules import CausalLMModule
from relit.run import revisions
from tests.support import tiny_causal

FIRST, SECOND = "1" * 40, "2" * 40


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """`publish(commit)` moves the main branch of the model own/net and the data set own/set."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["relit"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    model, data = tmp_path / "hub/models--own--net", tmp_path / "hub/datasets--own--set"
    for commit, layers in ((FIRST, 1), (SECOND, 2)):
        module = tiny_causal.module(tiny_causal.GPT2 | {"n_layer": layers})
        module.model.save_pretrained(model / "snapshots" / commit)
        module.tokenizer.save_pretrained(model / "snapshots" / commit)

    def load_dataset(name, config, split, revision):
        assert name == "own/set"
        texts = tiny_causal.texts({FIRST: 8, SECOND: 12}[revision], longest=9)
        return datasets.Dataset.from_dict({"text": [f"red {text}" for text in texts]})

    def move(commit, branch="main"):
        for repository in (model, data):
            (repository / "refs").mkdir(parents=True, exist_ok=True)
            (repository / "refs" / branch).write_text(commit)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    move(FIRST, "v1")
    move(FIRST)
    return move


def fit(pretrained, epochs):
    data = CausalLMDataModule("hf:own/set:train", batch_size=4)
    return relit.fit(
        tiny_causal.trainer("run", max_epochs=epochs), CausalLMModule(pretrained), data
    )


def test_a_name_may_give_a_tag_or_a_commit(publish):
    publish(SECOND)
    for suffix, layers, records in (("", 2, 12), ("@v1", 1, 8), (f"@{FIRST}", 1, 8)):
        module = CausalLMModule(f"own/net{suffix}")
        assert module.model.config.n_layer == layers and module.tokenizer is not None
        for source in (f"own/set{suffix}", f"hf:own/set{suffix}:train"):
            data = CausalLMDataModule(source, tokenizer=f"own/net{suffix}")
            assert len(data.train_dataloader().dataset) == records


def test_a_folder_may_have_an_at_sign_in_its_name(publish):
    shutil.copytree(f"hub/models--own--net/snapshots/{SECOND}", "net@v1")
    assert CausalLMModule("net@v1").model.config.n_layer == 2


def test_the_url_of_a_data_sets_files_is_pinned(publish, monkeypatch):
    monkeypatch.setattr(files, "_list_remote", lambda url: [url])
    publish(SECOND)
    with revisions.pinning({"dataset own/set": FIRST}):
        for url in ("hf://datasets/own/set/a.parquet", "hf://datasets/own/set@v1/a.parquet"):
            assert files.find_files(url) == [f"hf://datasets/own/set@{FIRST}/a.parquet"]


@pytest.mark.slow
def test_the_command_goes_on_with_the_commits_that_it_began_with(publish):
    config = {
        "model": {"class_path": "CausalLMModule", "init_args": {"pretrained": "own/net"}},
        "data": {"class_path": "CausalLMDataModule", "init_args": {"train": "own/set"}},
        "trainer": {"default_root_dir": "run", "accelerator": "cpu", "logger": False},
    }
    Path("a.yaml").write_text(yaml.safe_dump(config))

    def trained(*options):
        RelitCLI(["fit", "--config=a.yaml", *options])
        results, exported = (
            json.loads(Path("run", name).read_text())
            for name in ("all_results.json", "model/config.json")
        )
        return results["train_samples"], exported["n_layer"]

    assert trained("--trainer.max_epochs=1") == (8, 1)
    recorded = json.loads(Path("run/revisions.json").read_text())
    assert recorded == {"model own/net": FIRST, "dataset own/set": FIRST}
    publish(SECOND)
    assert trained("--trainer.max_epochs=2") == (16, 1)
    # A job that is killed before its first checkpoint leaves no more than this.
    for name in ("checkpoints", "model"):
        shutil.rmtree(Path("run", name))
    Path("run/all_results.json").unlink()
    assert trained("--trainer.max_epochs=1") == (8, 1)
    assert trained("--trainer.max_epochs=1", "--start_over") == (12, 2)


@pytest.mark.slow
def test_in_python_a_changed_model_is_named_with_the_way_back(publish, caplog):
    fit("own/net", 1)
    publish(SECOND)
    with pytest.raises(RelitError, match="holds a different run"):
        fit("own/net", 2)
    assert f"write own/net@{FIRST}" in caplog.text
    with pytest.raises(RelitError, match=f"began with own/net@{FIRST}"):
        fit(f"own/net@{SECOND}", 2)
    assert fit(f"own/net@{FIRST}", 2)["train_samples"] == 16
