"""The loop of an algorithm that learns from a dataset alone."""

from typing import Any

from rlpipe.config.schema import Config
from rlpipe.framework import middleware as mw
from rlpipe.framework.hooks import Middleware
from rlpipe.policy.base import Policy
from rlpipe.recipes.parts import evaluation, find_reward_model, replay_learning


def offline(cfg: Config, policy: Policy[Any]) -> list[Middleware]:
    """Load the dataset, evaluate if there is an env, learn from replay, and save checkpoints."""
    loader = mw.dataset_loader(cfg, policy)
    steps: list[Middleware] = [loader]
    if cfg.env.eval_env_id or cfg.env.env_id:
        steps += evaluation(cfg, policy)
    steps.append(mw.health_checker(cfg, policy))
    return [*steps, *replay_learning(cfg, policy, loader.buffer, find_reward_model(cfg, policy)), mw.CkptSaver(policy)]
