"""CPU time from `relit fit` to its first step, with warm caches.

python benchmarks/startup.py [--baseline CHECKOUT] [--recipe qa-demo] [--rounds 3]
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
# The time includes that of any program that the command has run.
PROBE = """
import os, lightning

def report():
    print("seconds", sum(os.times()[:4]), flush=True)

class Stop(lightning.Callback):
    def on_train_batch_start(self, *arguments):
        report()
        os._exit(0)
"""
COMMAND = "from relit.__main__ import main; main()"
LIBRARIES = "import torch, lightning, transformers, probe; probe.report()"


def install(tree, folder):
    """A copy with its bytecode, as pip leaves one, and with its own cache of data."""
    shutil.copytree(tree / "relit", folder / "relit", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(tree / "configs", folder / "configs")
    (folder / "probe.py").write_text(PROBE)
    compileall.compile_dir(folder, quiet=1)


def seconds(program, recipe, folder):
    """What a new process reports, in a new run directory."""
    with tempfile.TemporaryDirectory() as run:
        options = [f"--config=configs/{recipe}.yaml", f"--trainer.default_root_dir={run}"]
        options += ["--trainer.callbacks+=probe.Stop", "--trainer.accelerator=cpu"]
        settings = {"PYTHONPATH": str(folder), "RELIT_CACHE": str(folder / "cache")}
        done = subprocess.run(
            [sys.executable, "-c", program, "fit", *options],
            cwd=folder,
            env=os.environ | settings | {"OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        sys.exit(done.stderr)
    lines = done.stdout.splitlines()
    return [float(line.split()[1]) for line in lines if line.startswith("seconds ")]


def spread(values):
    return f"{median(values):.2f} ({min(values):.2f}–{max(values):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="another checkout of relit")
    parser.add_argument("--recipe", default="qa-demo")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    trees = {"relit": ROOT} | ({"baseline": options.baseline.resolve()} if options.baseline else {})

    libraries, whole, after = [], defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        for name, tree in trees.items():
            install(tree, Path(scratch, name))
            seconds(COMMAND, options.recipe, Path(scratch, name))  # It warms the caches.
        for _ in range(options.rounds):
            for name in trees:
                where = (options.recipe, Path(scratch, name))
                whole[name] += seconds(COMMAND, *where)
                imported, end = seconds(f"{LIBRARIES}; {COMMAND}", *where)
                libraries.append(imported)
                after[name].append(end - imported)

    print(f"Importing torch, lightning and transformers takes {spread(libraries)} CPU seconds.\n")
    print("| Tree | The command | Beyond those imports | With them already imported |")
    print("|---|---|---|---|")
    medians = {}
    for name in trees:
        beyond = median(whole[name]) - median(libraries)
        medians[name] = (median(whole[name]), beyond, median(after[name]))
        print(f"| {name} | {spread(whole[name])} | {beyond:.2f} | {spread(after[name])} |")
    if options.baseline:
        ratios = (f"{new / old:.2f}×" for new, old in zip(*medians.values(), strict=True))
        print(f"| Ratio | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main()
