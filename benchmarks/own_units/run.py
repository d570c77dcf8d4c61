"""Score the final weights of default settings on tasks in their own units: `python benchmarks/own_units/run.py`.

Nothing is set but the budget. A score of 0 is random or idle play, and 1 is the task's heuristic.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import scoring
import tasks

import rlpipe

sys.path.insert(0, str(Path(__file__).parents[1]))
from peers import peer_python

BUDGETS = {"ppo": 200_000, "dqn": 50_000, "sac": 10_000}
TASKS = {"ppo": tasks.CONTINUOUS + tasks.DISCRETE, "dqn": tasks.DISCRETE, "sac": tasks.CONTINUOUS}
UNEVALUATED = {"policy.eval.evaluator.eval_freq": 0}  # evaluations change no weights


def ours(algo, task, seed):
    with tempfile.TemporaryDirectory() as scratch:
        config = {"policy": {"type": algo}}
        run = rlpipe.train(config, env=task, seed=seed, steps=BUDGETS[algo], out=scratch, overrides=UNEVALUATED)
        return scoring.score(task, rlpipe.load_policy(run, checkpoint="last").act)


def sb3(algo, task, seed, *flags):
    script = Path(__file__).with_name("run_sb3.py")
    command = [peer_python("sb3"), script, algo, task.__name__, str(BUDGETS[algo]), str(seed), *flags]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


LIBRARIES = {"rlpipe": ours, "sb3": sb3, "sb3-normalized": lambda *given: sb3(*given, "--normalize")}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="+", default=["rlpipe"], choices=LIBRARIES)
    parser.add_argument("--algos", nargs="+", default=list(BUDGETS), choices=BUDGETS)
    parser.add_argument("--seeds", nargs="+", default=[0, 1, 2], type=int)
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    for algo in args.algos:
        for task in TASKS[algo]:
            for library in args.libraries:
                scores = [LIBRARIES[library](algo, task, seed) for seed in args.seeds]
                each = " ".join(f"{score:.2f}" for score in scores)
                print(f"{algo} {task.__name__} {library}: {sum(scores) / len(scores):.2f} ({each})", flush=True)
