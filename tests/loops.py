"""A user's recipes and middleware, written with public names only."""

import json
from pathlib import Path

import numpy as np

from rlpipe import recipes
from rlpipe.framework import Hooks, current_task
from rlpipe.framework.middleware import CkptSaver
from rlpipe.policy import PPOPolicy
from rlpipe.utils import get_rank


class Noise(Hooks):
    """Adds random rewards, and so changes what is learned."""

    def on_start(self, task):
        self.rng, self.calls = np.random.default_rng(task.seeds("reward noise")), 0
        self.heard = []

    def __call__(self, ctx):
        ctx.trajectories.reward += self.rng.normal(size=ctx.trajectories.reward.shape)
        self.calls += 1
        self.summary_fields = {"noise_calls": self.calls}
        current_task().log("noisy_rank", get_rank())

    def on_evaluation(self, result):
        self.heard.append(result.returns)
        current_task().checkpoints(current_task().setup.policies[0]).remove(["absent"])

    def on_finish(self, ctx):
        Path(f"heard_{get_rank()}.json").write_text(json.dumps(self.heard))

    def state_dict(self):
        return {"rng": self.rng.bit_generator.state, "calls": self.calls}

    def load_state_dict(self, state):
        self.rng.bit_generator.state, self.calls = state["rng"], state["calls"]


def noisy(cfg, policy):
    steps = recipes.on_policy(cfg, policy)
    steps.insert(-3, Noise())
    return steps


def without_collector(cfg, policy):
    return [*recipes.evaluation(cfg, policy), CkptSaver(policy)]


def two_evaluators(cfg, policy):
    return [*recipes.evaluation(cfg, policy), *recipes.on_policy(cfg, policy)]


def forgets_to_return(cfg, policy):
    recipes.on_policy(cfg, policy)


class NoisyPPO(PPOPolicy):
    recipe = noisy
