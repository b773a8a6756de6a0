"""On real sharded ranks the update, the gradient norms and the scores are one process's."""

from functools import cache

import pytest
import torch

from tests.sharding import cases
from tests.support import processes

pytestmark = pytest.mark.slow
_HARDEST = ["equal lengths", "lora", "skipped step", "t5 with beams", "own module"]
# By ranks and nodes: each case's name, and whether it is sharded within nodes.
LAUNCHES = {
    (2, 1): [(name, False) for name in cases.CASES if name not in _HARDEST],
    (3, 1): [(name, False) for name in ("adamw", *_HARDEST)],
    (4, 2): [("adamw", False), ("adamw", True), ("own module", True)],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    cases.prepare(folder := tmp_path_factory.mktemp("sharded"))
    return folder


@cache
def launched(layout, folder):
    ranks, nodes = layout
    return processes.Job(cases.train_all, LAUNCHES[layout], folder, ranks=ranks, nodes=nodes).wait()


alone = cache(cases.train)


@pytest.mark.parametrize(
    ("layout", "name", "within_nodes"),
    [(layout, *case) for layout, launch in LAUNCHES.items() for case in launch],
    ids=lambda one: "{}ranks_{}nodes".format(*one) if isinstance(one, tuple) else str(one),
)
def test_sharded_ranks_train_as_one_process_does(layout, name, within_nodes, folder):
    outcomes, expected = launched(layout, folder), alone(name, folder)
    assert all(one.code == 0 for one in outcomes), "\n".join(one.output for one in outcomes)
    by_rank = [one.value[LAUNCHES[layout].index((name, within_nodes))] for one in outcomes]
    largest = max(one.abs().max() for one in expected.update.values())
    assert largest > 1e-3 and expected.norms and "eval_loss" in expected.scores
    # In bfloat16, rounding depends on which examples share a micro-batch.
    absolute, relative = (0.05 * largest, 0.05) if "bf16" in name else (1e-5, 1e-4)
    for actual in by_rank:
        torch.testing.assert_close(actual.start, expected.start, rtol=0, atol=0)
        torch.testing.assert_close(actual.update, expected.update, rtol=0, atol=absolute)
        assert actual.norms == pytest.approx(expected.norms, rel=relative, abs=1e-5)
        assert actual.scores["eval_loss"] == pytest.approx(expected.scores["eval_loss"], relative)
        assert "bf16" in name or actual.scores == pytest.approx(expected.scores, relative)
    assert by_rank[0].texts == expected.texts
    assert ("eval_chrf" in expected.scores) == bool(expected.texts)
    copies = layout[1] if within_nodes else 1
    assert sum(actual.held for actual in by_rank) == copies * expected.held
    assert max(actual.held for actual in by_rank) < 0.65 * expected.held


def test_a_run_says_at_its_start_if_it_will_gather_the_whole_model(folder):
    output = launched((2, 1), folder)[0].output
    # Of these cases, only "from scratch, sampling" and "bart" generate.
    assert output.count("each rank gathers the whole model") == 2
    assert output.count("set the model's prediction_loss_only: true") == 2
