"""What `run` checks once its Slurm is up: both kinds of job survive a requeue, and finish their budget."""

import os
import re
import subprocess
import time
from pathlib import Path

from rlpipe.run import Run

SCRIPT = Path(__file__).parents[2] / "examples" / "slurm.sh"
STEPS = 120_000
JOBS = {"DDP": (1, []), "actor-learner": (2, ["--collectors", "2", "--encrypt"])}


def slurm(*command, **variables):
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True).stdout


def wait_until(condition, job):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline and state(job) != "FAILED", f"job {job} is {state(job)}"
        time.sleep(0.2)


def state(job):
    return re.search(r"JobState=(\w+)", slurm("scontrol", "show", "job", job))[1]


def check(name, processes, options):
    arguments = "cartpole_ppo", "--steps", str(STEPS), "--set", "env.stop_value=null", *options
    job = slurm("sbatch", "--parsable", SCRIPT, *arguments, PROCESSES=str(processes)).strip()
    run = Run(Path(f"runs/slurm_{job}"))
    wait_until(lambda: any(row["env_step"] >= 10_000 for row in run.metrics), job)
    slurm("scontrol", "requeue", job)
    wait_until(lambda: state(job) == "PENDING", job)
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")  # or Slurm holds it for two minutes
    wait_until(lambda: state(job) == "COMPLETED", job)

    [resumed_at] = map(int, re.findall(r"Resuming at env step (\d+)", Path(f"slurm-{job}.out").read_text()))
    assert 10_000 <= resumed_at < STEPS <= run.summary["env_step"] and run.summary["status"] == "finished"
    steps = [row["env_step"] for row in run.metrics if "loss" in row]
    assert steps == sorted(set(steps))
    print(f"{name}: requeued at step {resumed_at:,}, and finished at {run.summary['env_step']:,}", flush=True)


if __name__ == "__main__":
    for name, job in JOBS.items():
        check(name, *job)
