"""Random network distillation (Burda et al., 2019) as one middleware, which gets PPO up MountainCar's hill."""

import gymnasium
import torch
from torch import nn

from rlpipe.config import compile_config, load_config
from rlpipe.envs import SerialEnvManager
from rlpipe.framework import task
from rlpipe.framework.middleware import CkptSaver, StepCollector, gae_estimator, multistep_trainer
from rlpipe.model import ObservationNormalizer
from rlpipe.policy import PPOPolicy
from rlpipe.utils import set_pkg_seed


class NoveltyBonus:
    """Adds to each reward how badly one network predicts a fixed random one, which is worst where it has not been."""

    role = "learner"
    reads = ("trajectories",)
    writes = ()

    def __init__(self, size, weight):
        self.weight, self.normalizer = weight, ObservationNormalizer(size)
        self.fixed, self.predictor = (
            nn.Sequential(nn.Linear(size, 64), nn.Tanh(), nn.Linear(64, 16)) for _ in range(2)
        )
        self.optimizer = torch.optim.Adam(self.predictor.parameters(), lr=1e-3)

    def __call__(self, ctx):
        obs = torch.from_numpy(ctx.trajectories.next_obs)
        self.normalizer.observe(obs)
        obs = self.normalizer(obs)
        error = (self.predictor(obs) - self.fixed(obs).detach()).square().mean(-1)
        ctx.trajectories.reward += self.weight * (error / error.mean()).detach().numpy()
        self.optimizer.zero_grad()
        error.mean().backward()
        self.optimizer.step()

    def state_dict(self):
        return {name: part.state_dict() for name, part in vars(self).items() if hasattr(part, "state_dict")}

    def load_state_dict(self, state):
        for name, saved in state.items():
            getattr(self, name).load_state_dict(saved)


def stop_at_the_flag(ctx):
    """Without the bonus, every step costs 1 wherever it leads, and so nothing points to the flag."""
    if ctx.trajectories.terminated.any():
        print(f"Reached the flag after {ctx.env_step:,} steps")
        task.finish = True


def main():
    changes = {"exp_name": "runs/example_rnd", "env.env_id": "MountainCar-v0", "policy.model.normalize_obs": True}
    cfg = compile_config(load_config("cartpole_ppo", changes))
    set_pkg_seed(cfg.seed)
    policy = PPOPolicy(cfg.policy)
    envs = SerialEnvManager([lambda: gymnasium.make(cfg.env.env_id)] * cfg.env.collector_env_num)

    with task.start():
        task.use(StepCollector(cfg, policy.collect_mode, envs))
        task.use(NoveltyBonus(size=2, weight=0.5))
        task.use(gae_estimator(cfg, policy.collect_mode))
        task.use(multistep_trainer(policy.learn_mode))
        task.use(CkptSaver(policy))
        task.use(stop_at_the_flag)
        task.run()


if __name__ == "__main__":
    main()
