"""An env of your own, with no registration: train it with a curriculum, test it on a harder task, and serve it."""

import gymnasium
import numpy as np

import rlpipe
from rlpipe.framework import current_task


class Courier(gymnasium.Env):
    """Drive along a road to an address up to `reach` away. Each move costs fuel."""

    observation_space = gymnasium.spaces.Box(-5, 5, (1,))  # how far ahead the address is
    action_space = gymnasium.spaces.Discrete(3)  # back, wait, forward

    def __init__(self, reach=2):
        self.reach = reach

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.gap, self.steps = self.np_random.choice([-1, 1]) * self.np_random.integers(1, self.reach + 1), 0
        return np.float32([self.gap / 10]), {}

    def step(self, action):
        self.gap, self.steps = self.gap - (action - 1), self.steps + 1
        fuel, arrived = 0.02 * abs(action - 1), self.gap == 0
        return (
            np.float32([self.gap / 10]),
            arrived - fuel,
            arrived,
            self.steps == 30,
            {"fuel": fuel, "is_success": arrived},
        )


def curriculum(ctx):
    reach = 2 + ctx.env_step // 2000
    current_task().envs.set_attr("reach", reach)
    current_task().log("reach", reach)


if __name__ == "__main__":
    config = {"exp_name": "courier", "policy": {"type": "ppo"}, "env": {"info_keys": {"fuel": "sum"}}}
    run = rlpipe.train(config, steps=16_000, env=Courier, eval_env=lambda: Courier(reach=10), middleware=[curriculum])

    result = rlpipe.evaluate(run, env=lambda: Courier(reach=20), episodes=100)
    print(f"{result.info['is_success']:.0%} delivered, for {result.info['fuel']:.2f} of fuel each")

    policy = rlpipe.load_policy(run)
    print(policy.act_batch([[-0.3], [0.7]]), policy.inspect([0.7])["probabilities"])
