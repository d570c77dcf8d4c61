"""Checks, before a run starts, that the algorithm and its model suit the env."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rlpipe.compute.tensors import CPU, to_tensors
from rlpipe.data.batch import Batch, leaves
from rlpipe.envs.images import warn_of_unscaled_images
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.statistics import refuse_running_statistics, warn_of_running_statistics
from rlpipe.envs.trial import check_info_keys
from rlpipe.model.base import BundledModel
from rlpipe.model.memory import PreviousStep
from rlpipe.model.normalizer import ObservationNormalizer, PixelNormalizer
from rlpipe.policy.acting import DeterministicActor, SquashedGaussian
from rlpipe.policy.base import ALGORITHMS, Policy, algorithm_name
from rlpipe.policy.protocols import action_problem
from rlpipe.utils.errors import UsageError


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
        layers = [each for each in policy.compute_backend.layers if isinstance(each, ObservationNormalizer)]
        if not any(isinstance(each, PixelNormalizer) for each in layers):
            warn_of_unscaled_images(env, normalized=bool(layers))


def check_actions(policy: Policy[Any], envs: EnvManager, outputs: dict[str, Any]) -> None:
    """Check that what the policy's `collect_mode` returned holds an action of the right form for each stream."""
    tensors = dict(to_tensors(Batch(outputs), CPU).items())
    if problem := action_problem(tensors, envs.num_streams, envs.description) or _state_problem(policy, tensors):
        raise UsageError(f"{type(policy).__name__}.explore does not suit {envs.description.name}: {problem}")


def check_random_actions(policy: Policy[Any], outputs: dict[str, Any]) -> None:
    """Check that what `explore` records still holds when its action is replaced by a random one."""
    if "log_prob" in outputs:
        raise UsageError(
            f"{type(policy).__name__}.explore records the log_prob of its own action, which is not that of a random "
            "one; set policy.random_collect_size to 0"
        )


def check_action_space(kind: type[Policy[Any]], env: EnvDescription) -> None:
    if env.actions.kind not in kind.action_kinds:
        peers = [each for each in ALGORITHMS.values() if each.Settings.collects == kind.Settings.collects]
        able = sorted({algorithm_name(each) for each in peers if env.actions.kind in each.action_kinds})
        problem = f"needs {' or '.join(kind.action_kinds)} actions, but {env.name} takes {env.action_space}"
        if kind.action_kinds == ("discrete",) and env.actions.choices:
            problem = f"needs a single discrete choice, but {env.name} takes {env.action_space}"
        if env.turn_based and kind.action_kinds == ("team",):
            problem = f"is for agents that act at once, but {env.name} is turn-based"
        elif env.multi_agent and not env.turn_based:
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
    inputs, cause = _example_inputs(policy, env), None
    try:
        with torch.no_grad():
            problem = policy.output_problem(inputs, env) or _previous_step_problem(policy, env)
            if policy.state_size and not problem:
                problem = _state_problem(policy, policy.greedy(inputs))
    except Exception as error:
        problem, cause = f"it raised {error!r}", error
    if problem:
        shapes = " and ".join(str(list(each.shape)) for _, each in leaves(inputs.obs))
        raise UsageError(
            f"The model {type(policy.model).__name__} does not suit {env.name}: "
            f"given observations of shape {shapes}, {problem}"
        ) from cause


def check_new_run(policy: Policy[Any], env: EnvDescription) -> None:
    """Refuse to start a run that would train without an error, and then give a wrong policy."""
    name = algorithm_name(type(policy))
    rnn = str(policy.settings.model.get("rnn"))
    has_own_rnn = any(isinstance(layer, nn.RNNBase | nn.RNNCellBase) for layer in policy.compute_backend.layers)
    if (rnn in ("gru", "lstm") or ":" in rnn) and not (policy.state_size or has_own_rnn):
        raise UsageError(
            f"policy.model.rnn is {rnn}, but {name} keeps no state with the model {type(policy.model).__name__}; set "
            "it to null, or give the model a Memory and the algorithm supports_memory"
        )
    if isinstance(policy.acting, SquashedGaussian | DeterministicActor) and not env.actions.bounded:
        raise UsageError(
            f"{name} acts within the bounds of the action space, but {env.name} takes {env.action_space}; "
            "give the Box finite bounds, or use ppo"
        )
    trained = {id(each) for step in policy.compute_backend.steps for each in step.module.parameters()}
    if outside := trained - {id(each) for each in policy.model.parameters()}:
        use = _TensorUse()
        with torch.no_grad(), use:
            policy.greedy(_example_inputs(policy, env))
        if outside & use.ids:
            raise UsageError(
                f"{name} acts with trained parameters that are not part of its model, so saved weights, exports and "
                "collectors would lack what they learn; make them a submodule or a parameter of the model"
            )


def _state_problem(policy: Policy[Any], outputs: dict[str, Any]) -> str | None:
    needed = len(outputs["action"]), policy.state_size
    if not policy.state_size or getattr(outputs.get("next_state"), "shape", None) == needed:
        return None
    return f"explore and greedy should return a next_state of shape {list(needed)} too, such as advance gives"


def _previous_step_problem(policy: Policy[Any], env: EnvDescription) -> str | None:
    layers = [each for each in policy.compute_backend.layers if isinstance(each, PreviousStep)]
    if env.multi_agent or all(
        (list(x.choices), x.dimensions) == (env.actions.choices, env.actions.dimensions) for x in layers
    ):
        return None
    return f"its PreviousStep should have the choices {env.actions.choices} and {env.actions.dimensions} dimensions"


class _TensorUse(TorchFunctionMode):
    """Notes the `id` of each argument that a torch function is given."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            self.ids.update(map(id, argument if isinstance(argument, list | tuple) else [argument]))
        return func(*args, **(kwargs or {}))


def _example_inputs(policy: Policy[Any], env: EnvDescription) -> Batch:
    obs = env.observations.zeros(2)
    inputs = Batch(obs=obs, **policy.eval_mode.first_memory(len(obs)))
    if env.masked:
        inputs.action_mask = torch.ones(len(inputs), sum(env.actions.choices), dtype=torch.bool)
    tensors: Batch = to_tensors(inputs, policy.device)
    return tensors
