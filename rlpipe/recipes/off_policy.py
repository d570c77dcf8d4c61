"""The loop of an algorithm that collects into a replay buffer, and learns from that."""

from typing import Any

from rlpipe.config.schema import Config
from rlpipe.data.buffer.replay import ReplayBuffer
from rlpipe.framework import middleware as mw
from rlpipe.framework.hooks import Middleware
from rlpipe.policy.actor_critic import HasValues
from rlpipe.policy.base import Policy
from rlpipe.recipes.parts import collection, evaluation, find_reward_model, replay_learning, replay_settings


def off_policy(cfg: Config, policy: Policy[Any]) -> list[Middleware]:
    """Evaluate, collect, push to a replay buffer that may start with a dataset, learn, and save checkpoints."""
    steps: list[Middleware] = []
    if cfg.policy.get("dataset"):
        loader = mw.dataset_loader(cfg, policy)
        steps.append(loader)
        buffer = loader.buffer
    else:
        settings = replay_settings(policy)
        sections = [settings[view] for view in policy.views] or [settings]
        buffer = ReplayBuffer(max(section.replay_buffer_size for section in sections))
    steps += [*evaluation(cfg, policy), *collection(cfg, policy), mw.health_checker(cfg, policy)]

    if bonus := find_reward_model(cfg, policy):
        steps.append(mw.reward_trainer(cfg, bonus))
    if isinstance(policy, HasValues):  # advantages are stored with the rows, so the bonus must come before them
        if bonus:
            steps.append(mw.reward_estimator(cfg, bonus))
        steps += [mw.gae_estimator(cfg, policy.collect_mode, buffer), *replay_learning(cfg, policy, buffer)]
    else:
        steps += [mw.data_pusher(cfg, buffer), *replay_learning(cfg, policy, buffer, bonus)]
    return [*steps, mw.CkptSaver(policy)]
