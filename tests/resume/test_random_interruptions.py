"""A small sample of the random campaign, which tests/resume/campaign.py runs in full."""

import random

import pytest

from relit import lit_modules
from relit.run.directory import RunDirectory
from tests.resume import campaign
from tests.resume.campaign import Scenario
from tests.resume.campaign_tasks import TASKS


def test_a_start_clears_what_a_kill_left_half_written_but_not_another_runs(tmp_path):
    for folder in (".", "checkpoints", "epochs", "images", "eval", "test/midi", "other-run"):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / ".file.0123abcd.partial").touch()
    with RunDirectory(tmp_path).owned():
        assert [path.parent.name for path in tmp_path.rglob("*.partial")] == ["other-run"]


def test_the_campaign_has_every_task_module():
    covered = {type(task.build()[0]).__name__ for task in TASKS.values()}
    public = {name for name in lit_modules.__all__ if name.endswith("Module")}
    assert public - covered == {"BaseModule"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "wanted"),
    [
        (
            Scenario(
                "causal-lm", streamed=True, ranks=1, load_best=True, averaging=True, watchdog=True
            ),
            8,
        ),
        (Scenario("qa", streamed=False, ranks=2, load_best=False, averaging=False, workers=1), 4),
        (Scenario("pixel-mae", False, ranks=2, load_best=True, averaging=False, sharded=True), 3),
    ],
)
def test_random_interruptions_change_nothing(scenario, wanted, tmp_path):
    survived, _ = campaign.survive(scenario, wanted, tmp_path, random.Random(0))
    assert survived.total() == wanted
