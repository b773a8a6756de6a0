"""Real processes, as one or several ranks, forked from a server that has done the imports."""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload"])


@dataclass
class Outcome:
    code: int
    output: str  # stdout and stderr together
    value: object = None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, alive=lambda: True, interval=0.1):
    deadline = time.monotonic() + 600
    while not condition():
        assert alive() and time.monotonic() < deadline
        time.sleep(interval)


def _child(function, arguments, environment, folder, stem):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    os.setpgid(0, 0)  # So that a test can signal a rank together with its workers.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with stem.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    multiprocessing.set_start_method("fork", force=True)  # As in a fresh process on Linux.
    stem.with_suffix(".value").write_bytes(pickle.dumps(function(*arguments)))


class Job:
    """Starts `function(*arguments)` in each rank. Give its Trainer `**layout()`.

    With `fresh`, each rank is a new interpreter, as CUDA needs.
    """

    def __init__(self, function, *arguments, ranks=1, nodes=1, env=None, cwd=None, fresh=False):
        self._folder = tempfile.TemporaryDirectory()
        self._stems = [Path(self._folder.name, str(rank)) for rank in range(ranks)]
        group = {
            "WORLD_SIZE": str(ranks),
            "TEST_RANKS": str(ranks),
            "TEST_NODES": str(nodes),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self.processes = []
        for rank, stem in enumerate(self._stems):
            node, local = divmod(rank, ranks // nodes)
            mine = group | {"NODE_RANK": str(node), "LOCAL_RANK": str(local)} if ranks > 1 else {}
            environment = dict(os.environ) | mine | (env or {})
            environment.pop("PL_GLOBAL_SEED", None)
            process = (multiprocessing.get_context("spawn") if fresh else CONTEXT).Process(
                target=_child, args=(function, arguments, environment, cwd or stem.parent, stem)
            )
            process.start()
            self.processes.append(process)

    def wait(self, timeout=600):
        """One Outcome per rank. A rank that hangs is killed, and its code is None."""
        deadline, outcomes = time.monotonic() + timeout, []
        for process, stem in zip(self.processes, self._stems, strict=True):
            process.join(max(0, deadline - time.monotonic()))
            code = process.exitcode
            process.kill()
            log, value = stem.with_suffix(".log"), stem.with_suffix(".value")
            outcome = Outcome(code, log.read_text() if log.exists() else "")
            if code == 0 and value.exists():
                outcome.value = pickle.loads(value.read_bytes())
            outcomes.append(outcome)
        self._folder.cleanup()
        return outcomes


def layout():
    """Trainer arguments for the ranks that this process is one of."""
    ranks = int(os.environ.get("TEST_RANKS", 1))  # Lightning deletes WORLD_SIZE after a fit.
    nodes = int(os.environ.get("TEST_NODES", 1))
    hardware = {"accelerator": "cpu", "devices": ranks // nodes, "num_nodes": nodes}
    return hardware | {"strategy": "ddp" if ranks > 1 else "auto"}


def run(function, *arguments, **options):
    """Each rank's return value; fails with their output unless all succeed."""
    outcomes = Job(function, *arguments, **options).wait()
    assert all(one.code == 0 for one in outcomes), "\n".join(one.output for one in outcomes)
    return [one.value for one in outcomes]


def _command(arguments):
    from relit.__main__ import main

    sys.argv = ["relit", *map(str, arguments)]
    main()


def relit(*arguments, ranks=1, code=0, **options):
    """Run the `relit` command, check its exit status, and return rank zero's output."""
    if ranks > 1:
        arguments += ("--trainer.accelerator=cpu", f"--trainer.devices={ranks}")
    outcomes = Job(_command, arguments, ranks=ranks, **options).wait()
    assert outcomes[0].code == code, "\n".join(one.output for one in outcomes)
    return outcomes[0].output
