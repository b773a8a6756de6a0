"""A stand-in for scontrol, for tests that need no cluster."""

import os


def fake_scontrol(folder, failures=0, shown="JobState=RUNNING PreemptTime=None"):
    """Give a job's environment. Each requeue is recorded with the checkpoints that it found."""
    script = folder / "scontrol"
    script.write_text(
        f'#!/bin/sh\n[ "$1" = show ] && exec echo "JobId=$3 {shown}"\n'
        f'echo "$@" $(ls {folder}/run/checkpoints 2>/dev/null) >> {folder}/calls\n'
        f'[ "$(wc -l < {folder}/calls)" -gt {failures} ] || {{ echo busy >&2; exit 1; }}\n'
    )
    script.chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "41"}


def calls(folder):
    return (folder / "calls").read_text().splitlines() if (folder / "calls").exists() else []
