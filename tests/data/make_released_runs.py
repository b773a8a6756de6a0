"""Makes released_runs.tar.xz. Run it with relit 0.1.0 installed; see README.md."""

import os
import shutil
import signal
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import yaml

sys.path.append(str(Path(__file__).parents[2]))  # Last, so that the installed relit is the one run.

from relit.callbacks import Requeue
from relit.cli import RelitCLI
from tests.support import tiny_causal, tiny_pixels, tiny_qa, tiny_seq2seq

STOP_STEP = 4  # Of 6, which is inside the second epoch.


def splits(records):
    parts = {"train": records[:12], "val": records[12:15], "test": records[15:]}
    return {name: tiny_qa.write_jsonl(Path(f"{name}.jsonl"), rows) for name, rows in parts.items()}


def named(class_path, **init_args):
    return {"class_path": class_path, "init_args": init_args}


def qa():
    base = tiny_qa.save_model(Path("base"), **tiny_qa.NO_DROPOUT)
    best = named("ModelCheckpoint", monitor="eval_loss", filename="best-{step}")
    return {
        "model": named("QAModule", pretrained=base, lr=0.01),
        "data": named("QADataModule", **splits(tiny_qa.questions(18)), **tiny_qa.WINDOWS),
        "callbacks": [best, named("MinLRCosine")],
        "load_best": True,
    }


def seq2seq():
    tiny_seq2seq.network("t5", initializer_factor=1.0).save_pretrained("base")
    tiny_seq2seq.tokenizer("t5").save_pretrained("base")
    options = {"lr": 0.01, "generation": {"max_new_tokens": 3}}
    return {
        "model": named("Seq2SeqModule", pretrained="base", **options),
        "data": named("Seq2SeqDataModule", **splits(tiny_seq2seq.pairs(18)), prefix="reverse "),
        "callbacks": [named("EpochWeights"), named("FreezeEmbeddings")],
    }


def causal():
    tiny_causal.tokenizer().save_pretrained("words")
    config = tiny_causal.GPT2 | tiny_causal.NO_DROPOUT
    records = [{"text": text} for text in tiny_causal.texts(18)]
    return {
        "model": named("CausalLMModule", pretrained=config, tokenizer="words", lr=0.01),
        "data": named("CausalLMDataModule", **splits(records)),
    }


def classifier():
    config = {"model_type": "relit_pixel_mae", "image_width": 128, "num_channels": 1}
    config |= tiny_pixels.SIZES | tiny_pixels.NO_DROPOUT | {"hidden_size": 8}
    return {
        "model": named("PixelClassifierModule", pretrained=config, lr=0.01),
        "data": named("ScreenshotDataModule", **splits(tiny_pixels.labelled(18))),
    }


def stream():
    Path("shards").mkdir()
    records = [{"text": text} for text in tiny_causal.texts(15, longest=30)]
    for number in range(3):
        tiny_qa.write_jsonl(Path(f"shards/{number}.jsonl"), records[number::3])
    options = {"streaming": True, "shuffle_window": 2, "val_fraction": 0.2}
    config = tiny_causal.LLAMA
    tiny_causal.tokenizer().save_pretrained("words")
    return {
        "model": named("CausalLMModule", pretrained=config, tokenizer="words", lr=0.01),
        "data": named("CausalLMDataModule", train="shards", **options),
    }


def fit(name, stop_step=None):
    start_batch = Requeue.on_train_batch_start

    def signalling(self, trainer, *arguments):
        if trainer.global_step == stop_step:
            os.kill(os.getpid(), signal.SIGTERM)
        start_batch(self, trainer, *arguments)

    with patch.object(Requeue, "on_train_batch_start", signalling), suppress(SystemExit):
        RelitCLI(["fit", "--config=recipe.yaml"])
    Path("run/.lock").write_text("process 1 on node")
    if Path("run/curves.png").exists():  # Only its name matters, and it is the largest file.
        Path("run/curves.png").write_bytes(b"")
    Path("run").rename(name)


def anonymous(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def main():
    sys.argv[1:] = []
    top = Path(tempfile.gettempdir(), "released_runs")
    top.mkdir()
    os.environ["RELIT_CACHE"] = str(top / "cache")
    tasks = (qa, seq2seq, causal, classifier, stream)
    with tarfile.open(Path(__file__).with_name("released_runs.tar.xz"), "w:xz") as archive:
        for task in tasks:
            folder = top / task.__name__
            folder.mkdir()
            with chdir(folder):
                recipe = task()
                recipe["data"]["init_args"]["batch_size"] = 4
                trainer = {"default_root_dir": "run", "max_epochs": 2, "log_every_n_steps": 1}
                trainer |= {"accelerator": "cpu", "callbacks": recipe.pop("callbacks", [])}
                Path("recipe.yaml").write_text(yaml.safe_dump(recipe | {"trainer": trainer}))
                fit("stopped", STOP_STEP)
                fit("finished")
            archive.add(folder, task.__name__, filter=anonymous)
    shutil.rmtree(top)


if __name__ == "__main__":
    main()
