"""What PPO and PPG share: sampling actions, estimating advantages, and the clipped objective."""

from abc import abstractmethod
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.tensors import network_input, to_tensors
from rlpipe.compute.update import Metrics
from rlpipe.data.batch import Batch
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.functional.returns import continues, gae
from rlpipe.model.distributions import Distribution
from rlpipe.policy.base import Policy
from rlpipe.policy.settings import LearnSettings, PolicySettings, RolloutSettings
from rlpipe.utils.settings import NonNegative, Positive

_CHUNK = 1024  # observations valued at once, which bounds the memory that images take


class ClippedLearnSettings(LearnSettings):
    learning_rate: Positive = 3e-4
    """Adam's step size."""
    adam_eps: Positive = 1e-5
    """Adam's epsilon."""
    grad_clip_value: Positive = 0.5
    """The limit."""
    clip_ratio: Positive = 0.2
    """How far from 1 the probability ratio may go and still gain."""
    value_weight: NonNegative = 0.5
    """The weight of the value loss, which is half the squared error."""
    entropy_weight: NonNegative = 0.0
    """The weight of the entropy bonus."""


class ActorCriticPolicySettings(PolicySettings):
    learn: ClippedLearnSettings = Field(default_factory=ClippedLearnSettings)
    collect: RolloutSettings = Field(default_factory=RolloutSettings)


def clipped_policy_loss(
    log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, clip: Tensor | float
) -> tuple[Tensor, Metrics]:
    """-mean(min(r * A, clamp(r, 1 - clip, 1 + clip) * A)), with r = new / old probability. Inputs are `[batch]`."""
    log_ratio = log_prob - old_log_prob
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - clip, 1 + clip)  # type: ignore[arg-type]
    loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()
    with torch.no_grad():
        approx_kl = (ratio - 1 - log_ratio).mean()  # unbiased and never negative (Schulman, 2020)
        return loss, {"policy_loss": loss, "approx_kl": approx_kl, "clip_fraction": (clipped != ratio).float().mean()}


def value_loss(value: Tensor, target: Tensor) -> Tensor:
    """Half the mean squared error. Inputs are `[batch]`."""
    error = value - target
    return 0.5 * (error * error).mean()


class Assessment(NamedTuple):
    distribution: Distribution
    value: Tensor
    memory: dict[str, Tensor]
    """The `next_state` of a recurrent network."""


def run_network(network: Any, inputs: Batch) -> Assessment:
    """An `ActorCritic` or a `RecurrentActorCritic`, on rows that may have an `action_mask`."""
    memory = (inputs.state, inputs.get("linked")) if "state" in inputs else ()
    distribution, value, *state = network(network_input(inputs.obs), *memory)
    if "action_mask" in inputs:
        distribution = distribution.masked(inputs.action_mask)
    return Assessment(distribution, value, {"next_state": state[0]} if memory else {})


S = TypeVar("S", bound=ActorCriticPolicySettings)


class ActorCriticPolicy(Policy[S]):
    """A stochastic policy with a state value, trained on generalised advantage estimates."""

    @abstractmethod
    def assess(self, inputs: Batch) -> Assessment:
        """The distribution over actions, and the state's value in units of reward."""

    def greedy(self, inputs: Batch) -> dict[str, Tensor]:
        distribution, _, memory = self.assess(inputs)
        return {"action": distribution.mode(), **memory}

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        distribution, value, memory = self.assess(inputs)
        action = distribution.sample(generator)
        return {"action": action, "log_prob": distribution.log_prob(action), "value": value, **memory}

    def values(self, inputs: Batch) -> Any:
        """The present critic's value of each row of `inputs.obs`, as an array."""
        training = self.model.training
        self.set_training(False)
        with torch.no_grad():
            chunks = (to_tensors(inputs[at : at + _CHUNK], self.device) for at in range(0, len(inputs), _CHUNK))
            values = torch.cat([self.assess(chunk).value for chunk in chunks])
        self.set_training(training)
        return values.numpy(force=True)

    def estimate(self, rollout: Batch, revalue: bool = False) -> Batch:
        """A `[steps, envs]` rollout with `advantage` and `value_target`, from its own values or fresh ones."""
        steps = rollout.select("reward", "terminated", "truncated", "stream", "value")
        steps = steps.map(lambda field: field.numpy(force=True) if isinstance(field, Tensor) else field)
        if revalue or "value" not in steps:
            steps.value = self.values(rollout.select("obs", "state").flatten()).reshape(steps.reward.shape)

        linked = continues(steps)
        next_value = np.roll(steps.value, -1, axis=0)
        ends = rollout.select("next_obs", "next_state")[~linked]
        next_value[~linked] = self.values(Batch({name.removeprefix("next_"): field for name, field in ends.items()}))

        terminated = steps.terminated & (not self.settings.learn.ignore_done)
        gamma, lam = self.settings.collect.discount_factor, self.settings.collect.gae_lambda
        reward = self.reward_scale(to_tensors(steps.reward, self.device)).numpy(force=True)
        advantage = gae(reward, steps.value, next_value, terminated, linked, gamma, lam)
        return Batch(rollout, value=steps.value, advantage=advantage, value_target=advantage + steps.value)

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        distribution, value, _ = self.assess(inputs)
        if isinstance(distribution, Tensor):
            return "it returned a tensor for the policy; wrap that in rlpipe.model.Categorical or Gaussian"
        if value.shape != (len(inputs),):
            return f"its values should have shape {[len(inputs)]}, but have {list(value.shape)}"
        actions, action = env.actions, distribution.mode()
        fits = action.shape == actions.sample(len(inputs), np.random.default_rng(0)).shape
        if action.is_floating_point():
            kind, size, fits = "continuous", action.shape[-1], fits and bool(actions.dimensions)
        else:
            kind, size = "discrete", distribution.params.shape[-1]
            fits = fits and not actions.dimensions and size == sum(actions.choices)
        return None if fits else f"it should offer {actions.size} {actions.kind} actions, but offers {size} {kind} ones"
