"""The demo beside other load: on one thread, as `relit fit` chooses, and with spinning threads.

python benchmarks/shared_cores.py [--loads 1 2] [--steps 100]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
THREAD_SETTINGS = ("OMP_", "GOMP_", "KMP_", "MKL_NUM_THREADS")
SIDES = {
    "One thread": {"OMP_NUM_THREADS": "1"},
    "relit fit": {},
    "Spinning": {"GOMP_SPINCOUNT": "300000"},  # This is GNU OpenMP's default.
}


def demo(settings, steps):
    """The wall-clock seconds of the whole command, and of its training."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(THREAD_SETTINGS)}
    with tempfile.TemporaryDirectory() as run:
        options = ["--config=configs/pixel-demo.yaml", f"--trainer.default_root_dir={run}"]
        options += [f"--trainer.max_steps={steps}", "--trainer.accelerator=cpu"]
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "relit", "fit", *options],
            cwd=ROOT,
            env=inherited | settings,
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(done.stderr)
        return seconds, json.loads(Path(run, "all_results.json").read_text())["train_runtime"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--loads", type=int, nargs="+", default=[1], help="busy processes to start, for each row"
    )
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    demo(SIDES["One thread"], 1)  # It warms the caches.
    print("Seconds of training, and of the whole command.\n")
    print(f"| Busy processes | {' | '.join(SIDES)} | relit fit's training, against one thread |")
    print("|---" * (len(SIDES) + 2) + "|")
    for load in options.loads:
        with ExitStack() as busy:
            for _ in range(load):
                process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
                busy.enter_context(process)
                busy.callback(process.kill)
            times = {name: demo(settings, options.steps) for name, settings in SIDES.items()}
        cells = [f"{training:.1f}, {whole:.1f}" for whole, training in times.values()]
        ratio = times["relit fit"][1] / times["One thread"][1]
        print(f"| {load} | {' | '.join(cells)} | {ratio:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
