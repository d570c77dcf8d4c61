"""Checks, before a run starts, that the algorithm and its model suit the env."""

import logging
from contextlib import ExitStack
from typing import Any

import torch

from rlpipe.compute.tensors import CPU, to_tensors
from rlpipe.data.batch import Batch, leaves
from rlpipe.envs.images import warn_of_unscaled_images
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.statistics import refuse_running_statistics, warn_of_running_statistics
from rlpipe.envs.trial import check_info_keys
from rlpipe.model.base import BundledModel
from rlpipe.policy.base import ALGORITHMS, Policy, algorithm_name
from rlpipe.policy.protocols import action_problem
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)


def check_envs(cfg: EnvSettings, policy: Policy[Any], envs: EnvManager, *, training: bool = False) -> None:
    """Check that the policy can act in these envs, and that they give each of `env.info_keys`. Reset them afterwards.

    `cfg` is the config's `env` section. With `training`, also warn of what would harm learning.
    """
    env = envs.description
    if not cfg.allow_running_statistics:
        refuse_running_statistics(env, training)
    check_env(policy, env)
    check_info_keys(envs)
    if training:
        warn_of_running_statistics(env)
        warn_of_unscaled_images(env, getattr(policy.settings.model, "normalize_obs", False))


def check_actions(policy: Policy[Any], envs: EnvManager, outputs: dict[str, Any]) -> None:
    """Check that what the policy's `collect_mode` returned holds an action of the right form for each stream."""
    tensors = dict(to_tensors(Batch(outputs), CPU).items())
    if problem := action_problem(tensors, envs.num_streams, envs.description):
        raise UsageError(f"{type(policy).__name__}.explore does not suit {envs.description.name}: {problem}")


def check_action_space(kind: type[Policy[Any]], env: EnvDescription) -> None:
    if env.actions.kind not in kind.action_kinds:
        peers = [each for each in ALGORITHMS.values() if each.Settings.collects == kind.Settings.collects]
        able = sorted({algorithm_name(each) for each in peers if env.actions.kind in each.action_kinds})
        problem = f"needs {' or '.join(kind.action_kinds)} actions, but {env.name} takes {env.action_space}"
        if kind.action_kinds == ("discrete",) and env.actions.choices:
            problem = f"needs a single discrete choice, but {env.name} takes {env.action_space}"
        if env.multi_agent:
            problem = f"is for a single agent, but {env.name} is a multi-agent env"
            able = able or ["ippo", "mappo"]
        elif kind.action_kinds == ("team",):
            problem = f"is for a PettingZoo env, such as pettingzoo:mpe2.simple_spread_v4, but {env.name} has one agent"
        raise UsageError(f"{algorithm_name(kind)} {problem}; use one of {', '.join(able)}")


def check_env(policy: Policy[Any], env: EnvDescription) -> None:
    """Run the model on observations of `env`'s shape, and have the algorithm judge its output."""
    check_action_space(type(policy), env)
    if isinstance(policy.model, BundledModel):
        policy.model.settings.check_env(env)
    policy.compute_backend.set_training(False)
    inputs = Batch(obs=env.observations.zeros(2), **policy.eval_mode.first_memory(2 * env.streams))
    if env.masked:
        inputs.action_mask = torch.ones(len(inputs), sum(env.actions.choices), dtype=torch.bool)
    inputs = to_tensors(inputs, policy.device)
    cause = None
    try:
        with torch.no_grad():
            problem = policy.output_problem(inputs, env)
    except Exception as error:
        problem, cause = f"it raised {error!r}", error
    if problem:
        shapes = " and ".join(str(list(each.shape)) for _, each in leaves(inputs.obs))
        raise UsageError(
            f"The model {type(policy.model).__name__} does not suit {env.name}: "
            f"given observations of shape {shapes}, {problem}"
        ) from cause
    _warn_of_networks_outside(policy, inputs)


def _warn_of_networks_outside(policy: Policy[Any], inputs: Batch) -> None:
    """Warn if acting uses a trained network outside `policy.model`, which weights files and collectors would lack."""
    inside = set(policy.model.modules())
    trained = {layer for step in policy.compute_backend.steps for layer in step.module.modules()} - inside
    used: list[torch.nn.Module] = []
    with ExitStack() as hooks, torch.no_grad():
        for layer in trained:
            hooks.enter_context(layer.register_forward_pre_hook(lambda module, _: used.append(module)))
        if trained:
            policy.greedy(inputs)
    if used:
        log.warning(
            "%s acts with a %s that is not part of its model, so saved weights, exports and collectors lack what that "
            "has learned; make it a submodule of the model",
            type(policy).__name__,
            type(used[0]).__name__,
        )
