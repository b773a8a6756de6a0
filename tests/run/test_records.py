"""What a run tells its loggers, and what it records of each start."""

import json
import shlex
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from threading import Thread

import pytest
import yaml
from lightning import Callback
from lightning.pytorch.loggers import TensorBoardLogger

import relit
from relit.run.directory import RunDirectory
from relit.run.ledger import LEDGER_FILE
from relit.runtime.credentials import command_without_credentials, without_credentials
from tests.conftest import ROOT
from tests.run.test_own_files import fit, stop
from tests.support import processes, tiny_qa


def attempts(run):
    return list(map(json.loads, (run / "attempts.jsonl").read_text().splitlines()))


def board_settings(folder):
    """As TensorBoard's own plugin reads them from the events."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata

    contents = EventAccumulator(str(folder)).Reload().PluginTagToContent("hparams")
    start = metadata.parse_session_start_info_plugin_data(contents[metadata.SESSION_START_INFO_TAG])
    return {name: getattr(one, one.WhichOneof("kind")) for name, one in start.hparams.items()}


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("https://ann:p@ss@host/a@2.csv", "https://***@host/a@2.csv"),
        ("https://t0ken@host:8080/a.csv", "https://***@host:8080/a.csv"),
        ("s3://KEY:se/cr+et@bucket/a", "s3://***@bucket/a"),
        (
            "https://host/a.csv?X-Amz-Signature=a/b&sig=2",
            "https://host/a.csv?X-Amz-Signature=***&sig=***",
        ),
        ("zip://a.csv::https://t0ken@host/b.zip", "zip://***@host/b.zip"),
        ("zip://d/a.csv::https://ann:pw@host/b.zip", "zip://d/a.csv::https://***@host/b.zip"),
        ("hf://datasets/org/name@main/part-?.jsonl", None),
        ("http://host:8080/a@b.csv", None),
        ("org/model@v2", None),
    ],
)
def test_urls_lose_their_credentials_and_no_more(given, kept):
    assert without_credentials({"val": {"a": [given]}}) == {"val": {"a": [kept or given]}}
    assert command_without_credentials([f"--data.val={given}"]) == [f"--data.val={kept or given}"]


def test_options_that_are_secrets_are_hidden():
    given = {"api_key": "k", "token": "t", "eos_token": "</s>", "password": None}
    assert without_credentials(given) == given | {"api_key": "***", "token": "***"}
    words = """--x.api_key k --x.token=t --eos_token e '{"password": "a, b", "lr": 1}'"""
    hidden = """--x.api_key *** --x.token=*** --eos_token e '{"password": ***, "lr": 1}'"""
    assert command_without_credentials(shlex.split(words)) == shlex.split(hidden)


# Where SLURM is installed, Lightning's hint quotes the command, which xdist cannot send as UTF-8.
@pytest.mark.filterwarnings("ignore:The `srun` command is available")
def test_each_start_is_recorded_with_the_commit_that_it_ran_from(tmp_path, monkeypatch):
    def git(*arguments):
        identity = "-c", "user.name=A", "-c", "user.email=a@example.com"
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.setattr("sys.argv", ["train.py", "two words", "caf\udce9", "ftp://ann:pw@host/a"])
    run = tmp_path / "run"
    stop(run, 2)
    (tmp_path / "train.py").write_text("first")
    for arguments in (["init", "-q"], ["add", "train.py"], ["commit", "-qm", "Begin"]):
        git(*arguments)
    stop(run, 5)
    with pytest.raises(relit.RelitError, match="holds a different run"):
        fit(run, lr=1.0)
    (tmp_path / "train.py").write_text("second")
    fit(run)
    fit(run)

    commit, lines = git("rev-parse", "HEAD"), attempts(run)
    assert [(line["step"], line["git"]) for line in lines] == [
        (0, None),
        (2, {"commit": commit, "modified": False}),
        (5, {"commit": commit, "modified": True}),
    ]
    last = lines[-1]
    assert shlex.split(last["command"]) == [
        "train.py",
        "two words",
        "caf\udce9",
        "ftp://***@host/a",
    ]
    assert all(last["versions"][name] == version(name) for name in ("lightning", "numpy"))
    assert last["versions"]["relit"] == relit.__version__
    assert last["hardware"].items() >= {"device": "cpu", "ranks": 1, "nodes": 1}.items()
    (run / LEDGER_FILE).unlink()
    assert not RunDirectory(run).is_foreign(run / "attempts.jsonl")
    fit(run, start_over=True)
    assert len(attempts(run)) == 1 and attempts(run / "previous-1") == lines


def test_fit_in_python_sends_the_config_unless_it_is_told_not_to(tmp_path):
    fit(tmp_path, logger=TensorBoardLogger(tmp_path, "", "board"), gradient_clip_val=0.5)
    sent = board_settings(tmp_path / "board")
    expected = {"lr": 0.05, "model/init_args/lr": 0.05, "data/init_args/batch_size": 2}
    expected |= {"data/init_args/train": "7 items", "trainer/gradient_clip_val": 0.5}
    assert sent.items() >= expected.items() and "trainer/callbacks/0/init_args/keep" in sent
    logger = TensorBoardLogger(tmp_path, "", "silent")
    fit(tmp_path / "other", logger=logger, enable_autolog_hparams=False)
    assert not logger.hparams


class NamesTheLogger(Callback):
    def on_train_start(self, trainer, pl_module):
        print(f"self.logger is a {type(pl_module.logger).__name__} in {trainer.log_dir}.")


@pytest.fixture
def served(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_the_command_sends_its_whole_config_and_no_credentials(served, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    overlays = (ROOT / f"configs/overlays/{name}.yaml" for name in ("wandb", "tensorboard"))
    loggers = [yaml.safe_load(path.read_text())["trainer"]["logger"] for path in overlays]
    trainer = {"logger": loggers, "callbacks": [{"class_path": f"{__name__}.NamesTheLogger"}]}
    config = tiny_qa.write_config(tmp_path, data={"bad_records": "skip"}, trainer=trainer)
    with (tmp_path / "val.jsonl").open("a") as file:
        file.write("{a bad record, so that a warning names the source\n")
    url, hidden = (f"http://{user}@{served}/val.jsonl" for user in ("ann:hunter2", "***"))
    output = processes.relit("fit", *config, "--data.val", url, env={"WANDB_MODE": "offline"})
    run = tmp_path / "run"
    assert f"self.logger is a WandbLogger in {run}." in output
    assert attempts(run)[0]["command"] == f"relit fit --config {config[1]} --data.val '{hidden}'"

    expected = yaml.safe_load((run / "config.yaml").read_text().replace(url, hidden))
    assert yaml.safe_load((run / "tensorboard/hparams.yaml").read_text()) == expected
    assert board_settings(run / "tensorboard")["data/init_args/val"] == hidden
    (stored,) = run.glob("wandb/offline-run-*/*.wandb")
    records = map(Record.FromString, wandb_records(stored))
    updates = (item for record in records for item in record.config.update)
    sent = {item.key: json.loads(item.value_json) for item in updates}
    assert sent.items() >= expected.items()
    uploads = [stored, *stored.parent.glob("files/**/*"), *run.glob("tensorboard/*")]
    assert not [path for path in uploads if path.is_file() and b"hunter2" in path.read_bytes()]


def wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, and a header of 7 bytes before each piece."""
    content, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 2**15) and left < 7:
            at += left
            continue
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record += content[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # A whole record, or its last piece.
            yield record
            record = b""
