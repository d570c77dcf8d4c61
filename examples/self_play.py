"""Self-play against frozen earlier weights, as one middleware.

In Undercut, two players name a number from 1 to 5 at once. Each scores their own, unless one is exactly 1 below the
other and takes both. Against its latest self a player would go round in circles, so it plays a pool of earlier ones.
"""

import copy

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from rlpipe.config import compile_config
from rlpipe.envs import SerialEnvManager
from rlpipe.framework import task
from rlpipe.framework.middleware import CkptSaver, StepCollector, gae_estimator, multistep_trainer
from rlpipe.policy import IPPOPolicy
from rlpipe.utils import set_pkg_seed


class Undercut(ParallelEnv):
    possible_agents = ("player", "rival")
    metadata = {"name": "undercut"}  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Discrete(5, start=1)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        mine, theirs = actions["player"], actions["rival"]
        lead = (mine + theirs) * (theirs - mine) if abs(mine - theirs) == 1 else mine - theirs
        self.agents = []
        return {}, {"player": lead, "rival": -lead}, dict.fromkeys(actions, True), {}, {}


class FrozenRivals:
    """Keeps the rival's rows from being learned from, and then gives it weights that the player once had."""

    def __init__(self, model):
        (self.player, self.rival), self.pool = model.networks, []

    def __call__(self, ctx):
        ctx.trajectories.valid &= ctx.trajectories.obs.agent[..., 0]
        yield
        self.pool.append(copy.deepcopy(self.player.state_dict()))
        rng = np.random.default_rng(task.seeds(f"rival {ctx.total_step}"))
        self.rival.load_state_dict(self.pool[rng.integers(len(self.pool))])

    def state_dict(self):
        return {"pool": self.pool}

    def load_state_dict(self, state):
        self.pool = state["pool"]


def main():
    model = {"share_networks": False, "encoder_hidden_size_list": [16]}
    settings = {"type": "ippo", "model": model, "collect": {"n_sample": 256}, "learn": {"entropy_weight": 0.1}}
    cfg = compile_config(
        {"exp_name": "runs/self_play", "max_env_step": 20_000, "env": {"env_id": Undercut}, "policy": settings}
    )
    set_pkg_seed(cfg.seed)
    policy = IPPOPolicy(cfg.policy)

    with task.start():
        task.use(StepCollector(cfg, policy.collect_mode, SerialEnvManager([Undercut] * 32)))
        task.use(FrozenRivals(policy.model))
        task.use(gae_estimator(cfg, policy.collect_mode))
        task.use(multistep_trainer(policy.learn_mode))
        task.use(CkptSaver(policy))
        task.run()


if __name__ == "__main__":
    main()
