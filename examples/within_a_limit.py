"""From a thermostat to an exported policy that keeps a budget for energy."""

import gymnasium
import numpy as np

import rlpipe


class Heater(gymnasium.Env):
    """Keep a room near 294 kelvin with up to 6,000 watts, for 50 steps of an hour."""

    observation_space, action_space = gymnasium.spaces.Box(230, 330, (2,)), gymnasium.spaces.Box(0, 6000, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.inside, self.outside = 0, 290.0, self.np_random.uniform(265, 285)
        return np.float32([self.inside, self.outside]), {}

    def step(self, action):
        self.time += 1
        self.inside += (action[0] - 150 * (self.inside - self.outside)) / 600
        obs, discomfort = np.float32([self.inside, self.outside]), (self.inside - 294) ** 2
        return obs, -discomfort, False, self.time == 50, {"kwh": action[0] / 1000}


def thermostat(obs):
    return np.clip(500 * (300 - obs[:1]), 0, 6000)


if __name__ == "__main__":
    clone = rlpipe.train({"policy": {"type": "dagger", "expert": thermostat}}, env=Heater, steps=2000)
    frugal = {"policy": {"type": "ppo", "constraints": {"kwh": 120}}}  # the thermostat takes about 147
    run = rlpipe.train(frugal, env=Heater, init_from=clone, steps=200_000, baseline=thermostat)
    print(rlpipe.evaluate(run, episodes=100).info, rlpipe.export(run, "heater.c"))
