"""The parts from which the bundled recipes are put together. Each is a list of middleware, which may be empty."""

import inspect
from typing import Any

from rlpipe.config.schema import Config
from rlpipe.data.buffer.middleware import sample_range_view, use_time_check
from rlpipe.data.buffer.replay import ReplayBuffer
from rlpipe.envs.factory import make_manager
from rlpipe.framework import middleware as mw
from rlpipe.framework.hooks import Middleware
from rlpipe.policy.base import Policy, algorithm_name
from rlpipe.policy.settings import RNDSettings
from rlpipe.reward_model import GailRewardModel, RndRewardModel
from rlpipe.utils.distributed import get_rank
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import import_name


def evaluation(cfg: Config, policy: Policy[Any]) -> list[Middleware]:
    """The evaluator with its envs, and for a competitive game the rater. Under DDP only rank 0 has one."""
    if get_rank() != 0:
        return []
    envs = make_manager(cfg.env, evaluation=True)
    evaluator = mw.interaction_evaluator(cfg, policy.eval_mode, envs)
    return [evaluator, mw.elo_rater(cfg, policy, envs)] if cfg.games.competitive is True else [evaluator]


def collection(cfg: Config, policy: Policy[Any]) -> list[Middleware]:
    """The collector with its envs, after any exploration schedule."""
    steps: list[Middleware] = []
    if "eps" in policy.explores_with:
        steps.append(mw.eps_greedy_handler(cfg))
    by_steps = mw.SelfPlayCollector if cfg.games.opponents else mw.StepCollector
    collector = mw.EpisodeCollector if cfg.policy.collect.whole_episodes else by_steps
    return [*steps, collector(cfg, policy.collect_mode, make_manager(cfg.env))]


def replay_learning(
    cfg: Config, policy: Policy[Any], buffer: ReplayBuffer, reward_model: mw.RewardModel | None = None
) -> list[Middleware]:
    """The learner on views of `buffer`, after any rules for sequences, priorities, hindsight or constraints."""
    settings = replay_settings(policy)
    if policy.views:
        views = {
            name: _view(buffer, settings[name].max_use, settings[name].replay_buffer_size) for name in policy.views
        }
    else:
        views = {"": _view(buffer, settings.max_use, buffer.size)}
    rules: list[Middleware] = [rule for view in views.values() for rule in mw.sampling_rules(cfg, policy, view)]
    if policy.settings.get("constraints"):
        rules.append(mw.lagrange_penalty(cfg, views[""]))
    source = views if policy.views else views[""]
    return [*rules, *warm_up(policy), mw.OffPolicyLearner(cfg, policy.learn_mode, source, reward_model=reward_model)]


def replay_settings(policy: Policy[Any]) -> Any:
    """`policy.other.replay_buffer`. If the algorithm has views, it has a section for each."""
    if (settings := policy.settings.get("other", {}).get("replay_buffer")) is None:
        raise UsageError(
            f"{algorithm_name(type(policy))} would learn from replay, but has no policy.other.replay_buffer; "
            "derive its Settings from rlpipe.policy.OffPolicySettings, or set on_policy = True"
        )
    return settings


def find_reward_model(cfg: Config, policy: Policy[Any]) -> mw.RewardModel | None:
    """The reward model that `policy.reward_model` or `policy.rnd_exploration` asks for, if any."""
    settings = policy.settings
    if not (settings.reward_model or settings.rnd_exploration.weight):
        return None
    if not settings.collects or "team" in policy.action_kinds:
        key, name = "reward_model" if settings.reward_model else "rnd_exploration", algorithm_name(type(policy))
        raise UsageError(f"policy.{key} is for one agent that explores; remove it for {name}")
    if settings.reward_model and settings.rnd_exploration.weight:
        raise UsageError("A run has one reward model; remove policy.reward_model or policy.rnd_exploration.weight")
    if settings.reward_model:
        return _named_reward_model(cfg, policy)
    declared = {key: cfg.policy.rnd_exploration[key] for key in RNDSettings.model_fields}  # an old run may have more
    return RndRewardModel({**declared, "obs_shape": cfg.policy.model.obs_shape}, policy.device)


def warm_up(policy: Policy[Any]) -> list[Middleware]:
    """The middleware that holds the actor still, if `policy.learn.critic_warmup` asks for it."""
    return [mw.critic_warmup(policy)] if policy.settings.learn.get("critic_warmup") else []


def _named_reward_model(cfg: Config, policy: Policy[Any]) -> mw.RewardModel:
    name, options = policy.settings.reward_model, policy.settings.reward_model_kwargs
    if name != "gail" and ":" not in name:
        raise UsageError(f"policy.reward_model is {name!r}; choose gail, or name your own as module:Class")
    kind = GailRewardModel if name == "gail" else import_name(name, "policy.reward_model")
    try:
        inspect.signature(kind).bind(cfg, policy, **options)
    except TypeError as error:
        raise UsageError(
            f"policy.reward_model is built as {name}(cfg, policy, **reward_model_kwargs), but: {error}"
        ) from None
    model: mw.RewardModel = kind(cfg, policy, **options)
    return model


def _view(buffer: ReplayBuffer, max_use: int | None, newest: int) -> ReplayBuffer:
    view = buffer.view()
    if newest < buffer.size:
        view.use(sample_range_view(view, start=-newest))
    if max_use is not None:
        view.use(use_time_check(view, max_use))
    return view
