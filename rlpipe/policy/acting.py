"""Ways of acting. An algorithm holds one as `acting`, in place of defining `explore` and `greedy`."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from rlpipe.compute.tensors import network_input
from rlpipe.data.batch import Batch
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.model.distributions import Distribution, Gaussian, normal_like, parameters_of
from rlpipe.model.dqn import ActionValues
from rlpipe.policy.action_values import best_action, epsilon_greedy, inspect_values, q_network_problem
from rlpipe.policy.memory import advance, recall, recurrent_inputs
from rlpipe.policy.protocols import action_problem, actor_critic_problem, twin_critic_problem
from rlpipe.utils.errors import UsageError

Outputs = dict[str, Tensor]


class Holder(Protocol):
    """What a way of acting uses of the policy that holds it."""

    model: Any
    settings: Any

    def greedy(self, inputs: Batch) -> Outputs: ...


class Acting:
    """A way of acting. Each method stands in for `Policy`'s of the same name, and takes the policy first.

    All policies of a class share one, so it keeps no state. Whatever changes belongs in the policy or its model.
    """

    def explore(self, policy: Holder, inputs: Batch, generator: torch.Generator) -> Outputs:
        """Return an exploratory `action`, and any fields to record."""
        raise NotImplementedError

    def greedy(self, policy: Holder, inputs: Batch) -> Outputs:
        """Return the greedy `action`."""
        raise NotImplementedError

    def inspect(self, policy: Holder, inputs: Batch) -> Outputs:
        """Return diagnostics, such as Q-values or probabilities."""
        return {}

    def output_problem(self, policy: Holder, inputs: Batch, env: EnvDescription) -> str | None:
        """Return what is wrong with the model's output, or None. By default this checks the greedy action."""
        return action_problem(policy.greedy(inputs), len(inputs), env)


def _run_model(policy: Holder, obs: Any) -> ActionValues:
    q: ActionValues = policy.model(network_input(obs))
    return q


class EpsilonGreedy(Acting):
    """Takes the action with the highest Q-value, or with probability `inputs.eps` a random one.

    The model is a `QNetwork`. For any other, give `q_values(policy, obs)`.
    """

    def __init__(self, q_values: Callable[[Any, Any], ActionValues] = _run_model) -> None:
        self._q_values = q_values

    def explore(self, policy: Holder, inputs: Batch, generator: torch.Generator) -> Outputs:
        q, memory = self._run(policy, inputs)
        return {"action": epsilon_greedy(q, inputs, generator), **memory}

    def greedy(self, policy: Holder, inputs: Batch) -> Outputs:
        q, memory = self._run(policy, inputs)
        return {"action": best_action(q, inputs.get("action_mask")), **memory}

    def inspect(self, policy: Holder, inputs: Batch) -> Outputs:
        return inspect_values(self._run(policy, inputs)[0], inputs)

    def output_problem(self, policy: Holder, inputs: Batch, env: EnvDescription) -> str | None:
        return q_network_problem(self._run(policy, inputs)[0], inputs, env)

    def _run(self, policy: Holder, inputs: Batch) -> tuple[ActionValues, Outputs]:
        (features,), memory = advance(inputs, policy.model)
        return self._q_values(policy, features), memory


def actor_critic_outputs(network: Any, inputs: Batch) -> tuple[Distribution, Tensor, Outputs]:
    """Run an `ActorCritic` or a `RecurrentActorCritic` on `inputs.obs`, and apply any action mask.

    Returns the distribution, the values, and a dict with a recurrent network's `next_state`.
    """
    is_recurrent = "state" in inputs or "sequence" in inputs
    arguments = recurrent_inputs(network, inputs) if is_recurrent else [network_input(inputs.obs)]
    distribution, value, *state = network(*arguments)
    if "action_mask" in inputs and not isinstance(distribution, Tensor):
        distribution = distribution.masked(inputs.action_mask)
    return distribution, value, {"next_state": state[0]} if is_recurrent else {}


class StochasticActor(Acting):
    """Samples from the distribution of an `ActorCritic` or a `RecurrentActorCritic`. The greedy action is its mode.

    `records` names the fields to store beside each action. The network is the model, or its `submodule`.
    """

    def __init__(self, *records: Literal["log_prob", "value"], submodule: str = "") -> None:
        if not set(records) <= {"log_prob", "value"}:
            raise UsageError(f"StochasticActor records log_prob and value, not {records}; for more, extend explore")
        self._records, self._submodule = records, submodule

    def explore(self, policy: Holder, inputs: Batch, generator: torch.Generator) -> Outputs:
        distribution, value, memory = self._run(policy, inputs)
        outputs = {"action": distribution.sample(generator)}
        if "log_prob" in self._records:
            outputs["log_prob"] = distribution.log_prob(outputs["action"])
        if "value" in self._records:
            outputs["value"] = value
        return outputs | memory

    def greedy(self, policy: Holder, inputs: Batch) -> Outputs:
        distribution, _, memory = self._run(policy, inputs)
        return {"action": distribution.mode(), **memory}

    def inspect(self, policy: Holder, inputs: Batch) -> Outputs:
        distribution, value, _ = self._run(policy, inputs)
        return {**parameters_of(distribution), "value": value}

    def output_problem(self, policy: Holder, inputs: Batch, env: EnvDescription) -> str | None:
        distribution, value, _ = self._run(policy, inputs)
        return actor_critic_problem(distribution, value, inputs, env)

    def _run(self, policy: Holder, inputs: Batch) -> tuple[Distribution, Tensor, Outputs]:
        return actor_critic_outputs(policy.model.get_submodule(self._submodule), inputs)


class _TanhActor(Acting):
    """Acts with a `QActorCritic`. The greedy action is the tanh of its actor's mean."""

    def greedy(self, policy: Holder, inputs: Batch) -> Outputs:
        gaussian, memory = self._gaussian(policy, inputs)
        return {"action": gaussian.mean.tanh(), **memory}

    def output_problem(self, policy: Holder, inputs: Batch, env: EnvDescription) -> str | None:
        return twin_critic_problem(policy.model, inputs, env)

    def _gaussian(self, policy: Holder, inputs: Batch) -> tuple[Gaussian, Outputs]:
        """The critic's memory follows the episode too, so that replay has its state."""
        model = policy.model
        (features, _), memory = advance(inputs, model.actor, getattr(model, "critic", None))
        return model.actor(features), memory

    def _value(self, policy: Holder, inputs: Batch, action: Tensor) -> Tensor:
        """The lower of twin critics' values, or the mean of an ensemble's."""
        q = policy.model.critic(recall(policy.model.critic, inputs), action)
        return q.mean((1, 2)) if isinstance(q, Tensor) else torch.minimum(*q)


class SquashedGaussian(_TanhActor):
    """Takes the tanh of a sample from a `QActorCritic`'s actor, as SAC does. The greedy action has no noise."""

    def explore(self, policy: Holder, inputs: Batch, generator: torch.Generator) -> Outputs:
        gaussian, memory = self._gaussian(policy, inputs)
        return {"action": gaussian.sample(generator).tanh(), **memory}

    def inspect(self, policy: Holder, inputs: Batch) -> Outputs:
        gaussian, _ = self._gaussian(policy, inputs)
        return {**parameters_of(gaussian), "value": self._value(policy, inputs, gaussian.mean.tanh())}


class DeterministicActor(_TanhActor):
    """Takes the tanh of a `QActorCritic`'s mean, as TD3 does, and explores with noise of `collect.noise_sigma`."""

    def explore(self, policy: Holder, inputs: Batch, generator: torch.Generator) -> Outputs:
        outputs = policy.greedy(inputs)
        noise = policy.settings.collect.noise_sigma * normal_like(outputs["action"], generator)
        return outputs | {"action": (outputs["action"] + noise).clamp(-1, 1)}

    def inspect(self, policy: Holder, inputs: Batch) -> Outputs:
        action = policy.greedy(inputs)["action"]
        return {"mean": action, "value": self._value(policy, inputs, action)}
