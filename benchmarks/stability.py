"""Whether default PPO keeps a task that it has solved: the lowest return of a rollout after the first perfect one."""

import argparse
import logging
import tempfile

import gymnasium
import numpy as np
from gymnasium import spaces

import rlpipe


class Stripes(gymnasium.Env):
    """One of three stripes of an image is lit. Naming it pays 1, and ends the episode."""

    observation_space = spaces.Box(0, 255, (40, 60, 3), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lit = int(self.np_random.integers(3))
        return self.image(), {}

    def step(self, action):
        return self.image(), float(action == self.lit), True, False, {}

    def image(self):
        image = np.zeros((40, 60, 3), np.uint8)
        image[:, 20 * self.lit : 20 * self.lit + 20] = 255
        return image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    parser.add_argument("--steps", type=int, default=20_480)
    parser.add_argument("--no-guard", action="store_true", help="turn policy.learn.kl_guard off")
    args = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    gymnasium.register("Stripes-v0", Stripes)
    config = {"env": {"env_id": "Stripes-v0"}, "policy": {"type": "ppo", "eval": {"evaluator": {"eval_freq": 0}}}}
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as out:
            overrides = {"policy.learn.kl_guard": None} if args.no_guard else {}
            run = rlpipe.train(config, seed=seed, steps=args.steps, out=out, overrides=overrides)
            returns = np.array([row["episode_return"] for row in run.metrics])
        solved = np.flatnonzero(returns >= 0.999)
        lowest = f"{returns[solved[0] :].min():.3f}" if len(solved) else "never solved"
        print(f"seed {seed}: lowest afterwards {lowest}; all rollouts {returns.round(3).tolist()}", flush=True)


if __name__ == "__main__":
    main()
