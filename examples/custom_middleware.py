"""Three middleware of your own in a PPO pipeline: a function, a generator, and a class with state."""

import gymnasium
import numpy as np

from rlpipe.config import compile_config, load_config
from rlpipe.envs import SerialEnvManager
from rlpipe.framework import current_task, task
from rlpipe.framework.middleware import CkptSaver, StepCollector, gae_estimator, middleware, multistep_trainer
from rlpipe.policy import PPOPolicy
from rlpipe.utils import set_pkg_seed


@middleware(role="learner", reads=["trajectories"], writes=[])
def stay_central(ctx):
    """Reward shaping, on all `[steps, envs]` at once: the cart pays for its distance from the middle."""
    ctx.trajectories.reward -= 0.1 * np.abs(ctx.trajectories.next_obs[..., 0])


def log_drift(ctx):
    """What follows the yield runs after the later middleware. Entries of `train_output` become metrics."""
    yield
    ctx.train_output["drift"] = float(np.abs(ctx.trajectories.obs[..., 0]).mean())


class StopAfterLongEpisodes:
    """Ends the run once `count` training episodes have lasted `length` steps."""

    role = "learner"
    writes = ()

    def __init__(self, count, length):
        self.left, self.length = count, length

    def __call__(self, ctx):
        self.left -= sum(episode.length >= self.length for episode in ctx.finished_episodes)
        if self.left <= 0:
            current_task().finish = True

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


def main():
    cfg = compile_config(load_config("cartpole_ppo", {"exp_name": "runs/example_custom_middleware"}))
    set_pkg_seed(cfg.seed)
    policy = PPOPolicy(cfg.policy)
    envs = SerialEnvManager([lambda: gymnasium.make(cfg.env.env_id)] * cfg.env.collector_env_num)

    with task.start():
        task.use(StepCollector(cfg, policy.collect_mode, envs))
        task.use(stay_central)
        task.use(gae_estimator(cfg, policy.collect_mode))
        task.use(log_drift)
        task.use(multistep_trainer(policy.learn_mode))
        task.use(CkptSaver(policy))
        task.use(StopAfterLongEpisodes(count=5, length=100))
        task.run()


if __name__ == "__main__":
    main()
