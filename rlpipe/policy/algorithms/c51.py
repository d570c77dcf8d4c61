"""C51 (Bellemare et al., 2017): Q-learning of a categorical distribution of returns."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.envs import EnvDescription
from rlpipe.functional import categorical_projection
from rlpipe.model import C51DQN, C51ModelSettings
from rlpipe.policy.acting import EpsilonGreedy
from rlpipe.policy.action_values import action_value, best_action
from rlpipe.policy.base import Policy
from rlpipe.policy.batches import replay_loss
from rlpipe.policy.settings import EpsilonGreedySettings, OffPolicySettings, QLearnSettings
from rlpipe.policy.target import TargetNetwork
from rlpipe.utils.errors import UsageError

_FIRST_BOUND = 1e-12  # of a range that grows, so that the first reward sets its scale


class C51Settings(OffPolicySettings):
    model: C51ModelSettings = Field(default_factory=C51ModelSettings)
    learn: QLearnSettings = Field(default_factory=QLearnSettings)
    other: EpsilonGreedySettings = Field(default_factory=EpsilonGreedySettings)

    @model_validator(mode="after")
    def _range_is_in_the_envs_units(self) -> Self:
        if self.model.v_min is not None and "reward_norm" not in self.model_fields_set:
            self.assign_unchecked("reward_norm", False)
        return self


class C51Policy(Policy[C51Settings]):
    """C51, or categorical DQN (Bellemare et al., 2017). Its model returns logits `[batch, actions, atoms]`."""

    names = ("c51",)
    Settings = C51Settings
    Model = C51DQN
    acting = EpsilonGreedy(lambda policy, obs: policy.q_values(obs))
    action_kinds = ("discrete",)
    explores_with = ("eps",)
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    def build(self) -> None:
        support = self.model.settings if isinstance(self.model, C51DQN) else self.settings.model
        if (support.v_min is None) != (support.v_max is None):
            raise UsageError("Set both policy.model.v_min and v_max, or neither for a range that fits the returns")
        self.grows = support.v_min is None
        if support.v_min is None or support.v_max is None:
            self.fractions = torch.linspace(0, 1, support.n_atom)
            self.atoms = (_FIRST_BOUND * (2 * self.fractions - 1)).to(next(self.model.parameters()))
            self.model.register_buffer("atoms", self.atoms)  # so that the range is saved and sent with the weights
        else:
            self.atoms = torch.linspace(support.v_min, support.v_max, support.n_atom)
        self.target_network = TargetNetwork(self.model)
        self.update = UpdateStep(self.model, self.settings.learn)

    def q_values(self, obs: Any) -> Tensor:
        logits: Tensor = self.model(network_input(obs))
        return (logits.softmax(2) * self.atoms).sum(2)

    @torch.no_grad()
    def target(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The target distribution on the atoms, and its mean before that projection."""
        probabilities = self.target_network(network_input(batch.next_obs)).softmax(2)
        chooser = self.q_values(batch.next_obs) if self.settings.learn.double else (probabilities * self.atoms).sum(2)
        probabilities = action_value(probabilities, best_action(chooser, batch.get("next_action_mask")))
        returns = self.bootstrap(batch, self.atoms.expand_as(probabilities))
        return categorical_projection(probabilities, returns, self.atoms), (probabilities * returns).sum(1)

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        log_probabilities = action_value(self.model(network_input(batch.obs)), batch.action).log_softmax(1)
        target, mean = self.target(batch)
        cross_entropy = -(target * log_probabilities).sum(1)
        loss, priorities = replay_loss(batch, cross_entropy, cross_entropy)
        q = (log_probabilities.detach().exp() * self.atoms).sum(1)
        metrics = {"loss": loss, "q_value": q.mean(), **priorities}
        return loss, metrics | {"mean_target": mean} if self.grows else metrics

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        metrics = self.update(self.loss, data)
        self.target_network.follow(period=self.settings.learn.target_update_freq)
        if self.grows:
            self.cover(metrics.pop("mean_target"))
        yield metrics

    def cover(self, targets: Tensor) -> None:
        """Widen the range of the atoms to twice any target that is outside it."""
        (lowest, highest), low, high = targets.aminmax(), self.atoms[0], self.atoms[-1]
        low, high = torch.where(lowest < low, 2 * lowest, low), torch.where(highest > high, 2 * highest, high)
        self.atoms.copy_(torch.lerp(low, high, self.fractions))

    def observe(self, trajectories: Batch) -> None:
        super().observe(trajectories)
        if not (self.grows or self.settings.reward_norm):
            low, high = self.atoms[[0, -1]].tolist()
            if float(abs(trajectories.reward).max()) > max(high, 0) - min(low, 0):
                raise UsageError(
                    f"A reward is larger than C51's whole range of returns, {low:g} to {high:g}; "
                    "start a new run without policy.model.v_min and v_max, or with a wider range"
                )

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        found = list(self.model(network_input(inputs.obs)).shape)
        needed = [len(inputs), *env.actions.choices, len(self.atoms)]
        return None if found == needed else f"it should return logits of shape {needed}, but returned {found}"
