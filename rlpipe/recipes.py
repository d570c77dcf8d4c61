"""The standard pipelines, built from a config."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from rlpipe.config.compile import compile_config
from rlpipe.config.loading import ConfigSource, load_config
from rlpipe.data.buffer import ReplayBuffer
from rlpipe.data.buffer.middleware import sample_range_view, use_time_check
from rlpipe.envs.factory import make_manager
from rlpipe.framework import Task
from rlpipe.framework import middleware as mw
from rlpipe.framework.display import log_to_stderr
from rlpipe.framework.scheduler import Middleware
from rlpipe.policy.actor_critic import ActorCriticPolicy
from rlpipe.policy.base import Policy, algorithm
from rlpipe.run.folder import Run, is_vacant
from rlpipe.utils.errors import UsageError
from rlpipe.utils.global_rng import set_pkg_seed


def train(
    config: ConfigSource,
    *,
    seed: int | None = None,
    steps: int | None = None,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    model: nn.Module | None = None,
) -> Run:
    """Train a preset, a config file or a mapping, and return the run.

    `steps` is the budget of env steps. `out` is the run folder, by default a new one under `runs/`.
    `overrides` maps dotted keys to values. `model` is your own network, in place of the bundled one.
    """
    given = {key: value for key, value in (("seed", seed), ("max_env_step", steps)) if value is not None}
    with log_to_stderr():
        cfg = compile_config(load_config(config, {**(overrides or {}), **given}))
        cfg.exp_name = _folder_name(cfg, out)
        with Task().start() as task:
            set_pkg_seed(cfg.seed, use_cuda=cfg.policy.cuda)
            for middleware in pipeline(cfg, model):
                task.use(middleware)
            task.run()
    assert task.supervisor.run is not None
    return task.supervisor.run


def pipeline(cfg: Any, model: nn.Module | None = None) -> Iterator[Middleware]:
    """The middleware that train the algorithm of `cfg`, in order."""
    evaluator_envs = make_manager(cfg.env, min(cfg.env.evaluator_env_num, cfg.env.n_evaluator_episode))
    collector_envs = make_manager(cfg.env, cfg.env.collector_env_num, training=True)
    policy = algorithm(cfg.policy.type)(cfg.policy, model)

    yield mw.interaction_evaluator(cfg, policy.eval_mode, evaluator_envs)
    if "eps" in policy.explores_with:
        yield mw.eps_greedy_handler(cfg)
    yield mw.StepCollector(cfg, policy.collect_mode, collector_envs)
    yield from _on_policy(cfg, policy) if policy.on_policy else _off_policy(cfg, policy)
    yield mw.CkptSaver(policy)


def _on_policy(cfg: Any, policy: Policy[Any]) -> Iterator[Middleware]:
    yield mw.gae_estimator(cfg, policy.collect_mode)
    yield mw.multistep_trainer(policy.learn_mode)


def _off_policy(cfg: Any, policy: Policy[Any]) -> Iterator[Middleware]:
    replay = cfg.policy.other.replay_buffer
    buffer = ReplayBuffer(max(each.replay_buffer_size for each in [replay[view] for view in policy.views] or [replay]))
    if isinstance(policy, ActorCriticPolicy):
        yield mw.gae_estimator(cfg, policy.collect_mode, buffer)
    else:
        yield mw.data_pusher(cfg, buffer)
    views = {name: _view(buffer, replay[name]) for name in policy.views}
    yield mw.OffPolicyLearner(cfg, policy.learn_mode, views or _view(buffer, replay))


def _view(buffer: ReplayBuffer, settings: Any) -> ReplayBuffer:
    view = buffer.view()
    if settings.replay_buffer_size < buffer.size:
        view.use(sample_range_view(view, start=-settings.replay_buffer_size))
    if settings.max_use is not None:
        view.use(use_time_check(view, settings.max_use))
    return view


def _folder_name(cfg: Any, out: str | os.PathLike[str] | None) -> str:
    if out is None:
        return str(Path("runs", Path(cfg.exp_name).name))
    if not is_vacant(Path(out).expanduser()):
        raise UsageError(f"{out} already holds something; name a new or empty folder for the run")
    return os.fspath(out)
