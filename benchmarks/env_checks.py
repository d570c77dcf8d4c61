"""What the checks of observations cost: CPU time for an env step of CartPole, with them and with them patched out.

Rounds with and without alternate, and the fastest of each counts, so that a busy machine matters little.
"""

import time
from contextlib import ExitStack, closing
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import rlpipe
from rlpipe.envs import EnvDescription, EnvManager
from rlpipe.envs.factory import make_manager
from rlpipe.envs.managers.runner import EnvRunner

ENVS, STEPS, ROUNDS = 8, 50, 400


def microseconds_per_step(envs: EnvManager, checked: bool) -> float:
    actions = np.random.default_rng(0).integers(2, size=(STEPS, ENVS))
    with ExitStack() as stack:
        if not checked:
            stack.enter_context(patch.object(EnvRunner, "_is_plain", lambda *_: True))
            stack.enter_context(patch.object(EnvDescription, "check_values", lambda *_: None))
        envs.reset(range(ENVS))
        began = time.process_time()
        for action in actions:
            envs.step(action)
        return (time.process_time() - began) / (STEPS * ENVS) * 1e6


def microseconds_per_trained_step(steps: int = 8192) -> float:
    overrides = {"env.stop_value": None, "policy.eval.evaluator.eval_freq": 0, "env.collector_env_num": ENVS}
    with TemporaryDirectory() as folder:
        began = time.process_time()
        rlpipe.train("cartpole_ppo", steps=steps, out=folder, overrides=overrides)
        return (time.process_time() - began) / steps * 1e6


if __name__ == "__main__":
    with closing(make_manager({"env_id": "CartPole-v1"}, ENVS)) as manager:
        rounds = [[microseconds_per_step(manager, checked) for checked in (True, False)] for _ in range(ROUNDS)]
    with_checks, without = np.min(rounds, axis=0)
    cost, whole = with_checks - without, min(microseconds_per_trained_step() for _ in range(6))
    print(f"An env step takes {with_checks:.2f} microseconds with the checks, and {without:.2f} without")
    print(f"That is {cost:.2f}, or {cost / whole:.1%} of the {whole:.0f} that PPO takes for an env step")
