"""The rule for requeueing: only for a reason, only a running job, and not for ever."""

import math

import pytest

from relit import RelitError
from relit.cluster import slurm
from relit.cluster.attempt import STALLS_FILE, Attempt, Cause
from relit.commands import status
from relit.runtime import progress
from tests.support.scontrol import calls, fake_scontrol

RUNNING = "JobState=RUNNING PreemptTime=None"
PREEMPTED = "JobState=RUNNING PreemptTime=2030-01-01T10:00:00"


@pytest.fixture
def end(tmp_path, monkeypatch):
    """Start a job and end it at once."""
    monkeypatch.setattr(progress, "counters", [0, 0, 0])
    monkeypatch.setattr(slurm, "_PAUSES_IN_SECONDS", (0, 0, 0))

    def end(cause, shown=RUNNING, step=5, saved=3, cached=False, job="41"):
        for name, value in (fake_scontrol(tmp_path, shown=shown) | {"SLURM_JOB_ID": job}).items():
            monkeypatch.setenv(name, value)
        (tmp_path / "progress.json").write_text(f'{{"saved_step": {saved}, "seconds": 1}}')
        progress.counters[progress.STEP] = step
        return Attempt.begin(tmp_path).end(cause, cached)

    return end


@pytest.mark.parametrize(
    ("shown", "requeued"),
    [
        (RUNNING, {Cause.HANG, Cause.TIME_LIMIT}),
        (PREEMPTED, set(Cause)),
        ("JobState=RUNNING BatchFlag=0", {Cause.TIME_LIMIT}),
        ("JobState=COMPLETING PreemptTime=2030-01-01T10:00:00", set()),
        ("JobState=CANCELLED PreemptTime=None", set()),
    ],
)
def test_what_is_requeued(end, tmp_path, shown, requeued):
    assert {cause for cause in Cause if end(cause, shown)} == requeued
    assert len(calls(tmp_path)) == len(requeued)


def test_the_third_stall_ends_the_job_and_preemptions_do_not_count(end, tmp_path, capsys):
    assert end(Cause.HANG) and end(Cause.TIME_LIMIT)
    assert all(end(cause, PREEMPTED) for cause in Cause)
    with pytest.raises(RelitError, match=r"a hang or the time limit 3 times .* past step 5"):
        end(Cause.HANG, step=4)
    assert len(calls(tmp_path)) == 5
    status.main([str(tmp_path)])
    state, cause = capsys.readouterr().out.splitlines()[:2]
    assert state.split() == ["state", "failed"] and "job 41 met a hang" in cause
    assert end(Cause.HANG)  # The user may requeue the failed job by hand.


@pytest.mark.parametrize("change", [{"step": 6}, {"saved": 4}, {"cached": True}, {"job": "42"}])
@pytest.mark.parametrize("shown", [RUNNING, PREEMPTED])
def test_getting_further_or_submitting_again_resets_the_count(end, change, shown):
    assert end(Cause.HANG) and end(Cause.HANG) and end(Cause.HANG, shown, **change)
    same = change | {"cached": False}
    for _ in range(1 if shown == RUNNING else 2):
        assert end(Cause.HANG, **same)
    with pytest.raises(RelitError, match="3 times in a row"):
        end(Cause.HANG, **same)


def test_the_first_rank_acts_for_all_even_on_a_cut_file(end, tmp_path):
    (tmp_path / STALLS_FILE).write_text('{"job": "4\0\0')
    other_rank = Attempt.begin(tmp_path)
    assert end(Cause.HANG) and other_rank.end(Cause.HANG, False)
    assert len(calls(tmp_path)) == 1


def test_a_job_of_unknown_state_is_not_requeued(end, tmp_path, caplog):
    assert not end(Cause.SIGTERM, shown="") and "kept failing" in caplog.text
    with pytest.raises(RelitError, match="scontrol show job 41 kept failing"):
        end(Cause.TIME_LIMIT, shown="")
    assert not calls(tmp_path)


@pytest.mark.parametrize(("limit", "left"), [("1-02:00:00", 89_877), ("UNLIMITED", math.inf)])
def test_the_time_left(end, limit, left):
    end(Cause.SIGTERM, f"{RUNNING} RunTime=01:02:03 TimeLimit={limit}")
    assert slurm.state("41").seconds_left == left
