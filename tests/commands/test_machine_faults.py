"""A fault of the machine gets one line with a remedy, and the user's own bug its traceback."""

import errno
import io
import os
import resource
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import torch
from lightning import Callback

from relit.lit_modules import QAModule
from relit.lit_modules.core.continuation import Continuation, output_files
from relit.runtime import atomic
from relit.tasks.midi import MidiCodec
from tests.support import processes, tiny_qa

pytestmark = pytest.mark.slow


def limit_files_to(size):
    """The kernel then fails a longer write, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


class FillsDisk(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == 2:
            limit_files_to(Path(trainer.default_root_dir, "metrics.csv").stat().st_size)


class FillsDiskAfterTraining(Callback):
    def teardown(self, trainer, pl_module, stage):
        limit_files_to(9000)


class KillsWorker(Callback):
    def on_train_batch_end(self, trainer, *arguments):
        for worker in torch.multiprocessing.active_children():
            os.kill(worker.pid, signal.SIGKILL)
            worker.join()


class OpensMissingFile(Callback):
    def on_train_start(self, trainer, pl_module):
        Path("labels.txt").read_text()


class TooLarge(QAModule):
    def setup(self, stage):
        super().setup(stage)
        # A layer of torch's, called by relit, asks for more than any address space.
        self.model.qa_outputs = torch.nn.ConstantPad1d((0, 2**52), 0.0)


def _fit(arguments, file_limit):
    if file_limit:
        limit_files_to(file_limit)
    output = io.StringIO()  # The limit would cut a log file too.
    with redirect_stderr(output), redirect_stdout(output), pytest.raises(SystemExit, match=r"[12]"):
        processes._command(("fit", *arguments))
    limit_files_to(resource.RLIM_INFINITY)
    return output.getvalue()


def last_line(*arguments, file_limit=None):
    (output,) = processes.run(_fit, arguments, file_limit)
    assert "Traceback" not in output
    return output.splitlines()[-1]


def test_a_full_disk_is_named_wherever_it_strikes_and_the_run_goes_on(tmp_path):
    config = tiny_qa.write_config(tmp_path, data={"cache_dir": str(tmp_path / "cache")})
    tiny_qa.write_jsonl(tmp_path / "train.jsonl", tiny_qa.questions(80))
    config += ("--trainer.max_steps=4",)
    line = last_line(*config, file_limit=6000)
    assert f"File too large: {tmp_path}/cache/" in line and "data.cache_dir" in line
    for callback, name in (("FillsDisk", "metrics.csv"), ("FillsDiskAfterTraining", "model")):
        line = last_line(*config, f"--trainer.callbacks={__name__}.{callback}")
        assert line.startswith(f"relit: error: File too large: {tmp_path}/run/{name}; make room")
    assert "finished" in processes.relit("fit", *config)


def _fit_with_read_only_home(arguments, home):
    def refuse(event, details):  # Root, as whom tests may run, ignores a folder's mode.
        if event == "os.mkdir" and Path(details[0]).is_relative_to(home):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), details[0])

    os.environ |= {"HOME": str(home), "RELIT_CACHE": "", "XDG_CACHE_HOME": ""}
    refuse.__code__ = refuse.__code__.replace(co_filename="<kernel>")  # It is no user's code.
    sys.addaudithook(refuse)
    return _fit(arguments, None)


def test_a_read_only_home_names_the_way_to_move_the_cache(tmp_path):
    config = tiny_qa.write_config(tmp_path)
    (output,) = processes.run(_fit_with_read_only_home, config, tmp_path / "home")
    line = output.splitlines()[-1]
    assert f"{tmp_path}/home/.cache" in line and "point data.cache_dir or RELIT_CACHE at" in line


def test_running_out_of_memory_names_the_batch_size(tmp_path):
    line = last_line(*tiny_qa.write_config(tmp_path), f"--model={__name__}.TooLarge")
    assert line.startswith("relit: error: out of memory") and "data.batch_size" in line


def test_a_killed_worker_is_one_line(tmp_path):
    config = tiny_qa.write_config(tmp_path, data={"num_workers": 1})
    line = last_line(*config, f"--trainer.callbacks={__name__}.KillsWorker")
    assert "worker was killed" in line and "data.num_workers" in line


def test_the_users_own_error_and_debugging_keep_the_traceback(tmp_path):
    config = tiny_qa.write_config(tmp_path)
    output = processes.relit(
        "fit", *config, f"--trainer.callbacks={__name__}.OpensMissingFile", code=1
    )
    assert "in on_train_start" in output and "FileNotFoundError" in output
    assert "Traceback" in processes.relit(
        "status", tmp_path / "bert", env={"RELIT_DEBUG": "1"}, code=1
    )


def test_a_name_that_is_not_utf_8_is_read_or_named_before_training(tmp_path):
    config = (*tiny_qa.write_config(tmp_path), "--trainer.max_steps=1")
    (tmp_path / "data").mkdir()
    path = tiny_qa.write_jsonl(tmp_path / os.fsdecode(b"data/caf\xe9.jsonl"), tiny_qa.questions(4))
    assert "data/caf\\xe9.jsonl is not UTF-8; rename it" in last_line(
        *config, f"--data.test={path}"
    )
    assert "finished;" in processes.relit("fit", *config, f"--data.test={tmp_path / 'data'}")


def test_the_continuations_of_a_midi_file_with_the_longest_name_can_be_written(tmp_path):
    piece = Continuation([2], seed=0, name=f"{'é' * 125}.mid")
    files = output_files([piece], MidiCodec({}).tokenizer())
    for name in files.keys() - {"predictions.jsonl"}:
        atomic.write_bytes(tmp_path / name, files[name])
    endings = {path.name.rpartition("é")[2] for path in (tmp_path / "midi").iterdir()}
    assert endings == {"-prompt.mid", "-continuation.mid", "-both.mid"}


def test_a_name_of_the_greatest_length_can_be_written(tmp_path):
    atomic.write_text(tmp_path / ("é" * 127), "whole")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]
    with pytest.raises(OSError, match="é" * 128) as raised:
        atomic.write_text(tmp_path / ("é" * 128), "whole")
    assert raised.value.errno == errno.ENAMETOOLONG
