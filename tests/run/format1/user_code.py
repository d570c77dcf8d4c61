"""The envs, middleware and script behind the stored runs. Like a user's code, it stays as it is when rlpipe changes."""

import gymnasium
import numpy as np
from gymnasium import spaces

from rlpipe.config import compile_config
from rlpipe.data import BufferMiddleware, ReplayBuffer
from rlpipe.data.buffer.middleware import use_time_check
from rlpipe.envs import SerialEnvManager
from rlpipe.framework import current_task, task
from rlpipe.framework.middleware import (
    CkptSaver,
    OffPolicyLearner,
    StepCollector,
    data_pusher,
    eps_greedy_handler,
    interaction_evaluator,
)
from rlpipe.policy import DQNPolicy
from rlpipe.utils import set_pkg_seed


class Bits(gymnasium.Env):
    """A goal env: flip one of four bits a step until they match the goal."""

    observation_space = spaces.Dict(
        {name: spaces.MultiBinary(4) for name in ("observation", "achieved_goal", "desired_goal")}
    )
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, 4), dtype=np.int8)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.bits[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.bits, self.goal, {}))
        return self.observe(), reward, False, self.steps == 5, {"is_success": reward == 0}

    def observe(self):
        return {"observation": self.bits.copy(), "achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (achieved_goal != desired_goal).any(axis=-1)


class Stall(gymnasium.Env):
    """Buy (1) or wait (0). Buying pays the day's demand, less a price that a curriculum raises."""

    observation_space = spaces.Box(0, 9, (2,))
    action_space = spaces.Discrete(2)
    price = 0.1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        return self.observe(), {"cost": 0.0}

    def step(self, action):
        cost = self.price * action
        reward = self.demand * action - cost
        self.day += 1
        return self.observe(), float(reward), False, self.day == 11, {"cost": float(cost)}

    def observe(self):
        self.demand = self.np_random.random()
        return np.array([self.demand, self.price], np.float32)


def curriculum(ctx):
    price = 0.1 + ctx.env_step / 500
    current_task().envs.set_attr("price", price)
    current_task().log("price", price)


class ObservationNoise(BufferMiddleware):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def sampled(self, batch):
        batch.obs += self.rng.normal(0, 0.1, batch.obs.shape)

    def state_dict(self):
        return {"rng": self.rng.bit_generator.state}

    def load_state_dict(self, state):
        self.rng.bit_generator.state = state["rng"]


def script(config):
    """DQN composed by hand, with a buffer middleware of the user's and a bundled one."""
    cfg = compile_config(config)
    set_pkg_seed(cfg.seed)
    policy = DQNPolicy(cfg.policy)
    buffer = ReplayBuffer(cfg.policy.other.replay_buffer.replay_buffer_size)
    buffer.use(ObservationNoise())
    buffer.use(use_time_check(buffer, 3))

    def envs(count):
        return SerialEnvManager([lambda: gymnasium.make("CartPole-v1")] * count)

    with task.start():
        task.use(interaction_evaluator(cfg, policy.eval_mode, envs(1)))
        task.use(eps_greedy_handler(cfg))
        task.use(StepCollector(cfg, policy.collect_mode, envs(2)))
        task.use(data_pusher(cfg, buffer))
        task.use(OffPolicyLearner(cfg, policy.learn_mode, buffer))
        task.use(CkptSaver(policy))
        task.run()
