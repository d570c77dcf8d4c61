"""DQN with a buffer middleware of your own, which adds noise to sampled observations."""

from typing import Any

import gymnasium
import numpy as np

from rlpipe.config import compile_config
from rlpipe.data import Batch, BufferMiddleware, ReplayBuffer
from rlpipe.envs import SerialEnvManager
from rlpipe.framework import task
from rlpipe.framework.middleware import OffPolicyLearner, StepCollector, data_pusher, eps_greedy_handler
from rlpipe.policy import DQNPolicy
from rlpipe.utils import set_pkg_seed

CONFIG = {
    "exp_name": "runs/noisy_replay",
    "max_env_step": 3000,
    "env": {"env_id": "CartPole-v1"},
    "policy": {"type": "dqn", "nstep": 3, "other": {"eps": {"decay": 2000}}},
}


class ObservationNoise(BufferMiddleware):
    """A sampled batch is a copy, so the stored rows stay clean and each draw gets fresh noise."""

    def __init__(self, deviation: float, seed: int) -> None:
        self.deviation, self.rng = deviation, np.random.default_rng(seed)

    def sampled(self, batch: Batch) -> None:
        batch.obs += self.rng.normal(0, self.deviation, batch.obs.shape)

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self.rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]


def main() -> None:
    cfg = compile_config(CONFIG)
    set_pkg_seed(cfg.seed)
    policy = DQNPolicy(cfg.policy)
    envs = SerialEnvManager([lambda: gymnasium.make(cfg.env.env_id)] * cfg.env.collector_env_num)
    buffer = ReplayBuffer(cfg.policy.other.replay_buffer.replay_buffer_size)
    buffer.use(ObservationNoise(0.01, cfg.seed))

    with task.start():
        task.use(eps_greedy_handler(cfg))
        task.use(StepCollector(cfg, policy.collect_mode, envs))
        task.use(data_pusher(cfg, buffer))
        task.use(OffPolicyLearner(cfg, policy.learn_mode, buffer))
        task.run()


if __name__ == "__main__":
    main()
