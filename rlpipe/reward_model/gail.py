"""Generative adversarial imitation learning (Ho and Ermon, 2016): reward steps that pass for an expert's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from rlpipe.config import Config
from rlpipe.data import Batch, to_arrays
from rlpipe.envs import EnvDescription, RecordedExperience
from rlpipe.model import ObservationNormalizer, make_encoder
from rlpipe.policy import LearnSettings, Metrics, Policy, UpdateStep, algorithm_name, network_input, to_tensors
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import Positive, PositiveCount, Settings, Size

_LONGEST_HORIZON = 100.0  # steps


class DiscriminatorSettings(Settings):
    """`policy.reward_model_kwargs` of GAIL."""

    hidden_size_list: list[Size] = Field(default=[64, 64], min_length=1)
    learning_rate: Positive = 1e-3
    batch_size: PositiveCount = 128
    update_per_collect: PositiveCount = 16


class _Discriminator(nn.Module):
    """From a step's `obs`, `action` and `terminated` to the logit of its being the expert's."""

    def __init__(self, env: EnvDescription, model: Any, widths: list[int]) -> None:
        super().__init__()
        self._choices = env.actions.choices
        self.encoder, features = make_encoder(
            model.obs_shape, encoder_hidden_size_list=widths[:1], normalize_obs=model.normalize_obs
        )
        inputs = features + sum(self._choices) + env.actions.dimensions + 1
        self.layers, width = make_encoder(inputs, encoder_hidden_size_list=widths, normalize_obs=False)
        self.output = nn.Linear(width, 1)

    def forward(self, steps: Batch) -> Tensor:
        action, count = steps.action.reshape(len(steps), -1), len(self._choices)
        parts = [self.encoder(network_input(steps.obs)), steps.terminated[:, None].float()]
        parts += [functional.one_hot(action[:, i].long(), options).float() for i, options in enumerate(self._choices)]
        if action.shape[1] > count:
            parts.append(action[:, count:])
        logits: Tensor = self.output(self.layers(torch.cat(parts, 1)))
        return logits.squeeze(1)


class GailRewardModel:
    """GAIL's reward, in place of the env's: the logit of a discriminator between `policy.dataset` and the agent.

    A step that terminates is rewarded as if it repeated for ever, like an absorbing state (Kostrikov et al., 2019).
    So the sign of the reward favours neither staying alive nor ending early, and the agent ends as the expert does.
    """

    replaces_reward = True
    averages_gradients = True

    def __init__(self, cfg: Config, policy: Policy[Any], **options: Any) -> None:
        settings, name = policy.settings, algorithm_name(type(policy))
        if not (policy.on_policy and "dataset" in type(settings).model_fields):
            raise UsageError(f"GAIL's reward model is for the algorithm gail, not {name}; change policy.type")
        if not settings.dataset:
            raise UsageError(f"{name} needs an expert's episodes; give --dataset, or set policy.dataset")
        if unknown := options.keys() - DiscriminatorSettings.model_fields.keys():
            known = ", ".join(DiscriminatorSettings.model_fields)
            raise UsageError(f"policy.reward_model_kwargs has {min(unknown)}, but GAIL takes {known}")
        self.settings = DiscriminatorSettings.parse(options, "policy.reward_model_kwargs")
        self.device, self._policy = policy.device, policy
        self._recorded = RecordedExperience(
            settings.dataset, cfg.env, columns=settings.dataset_columns, layout=settings.dataset_layout
        )

    def start(self, env: EnvDescription) -> None:
        """Read the expert's steps as the env's spaces encode them, and build the discriminator."""
        self._env = env
        chunks = [self._executed(rows) for rows in self._recorded.transitions(env)]
        if not chunks:
            raise UsageError(f"The dataset {self._recorded.name} has no whole step; record an episode or more")
        self._expert = Batch.concatenate(chunks)
        model = getattr(self._policy.model, "settings", self._policy.settings.model)
        self.discriminator = _Discriminator(env, model, self.settings.hidden_size_list).to(self.device)
        self._update = UpdateStep(self.discriminator, LearnSettings(learning_rate=self.settings.learning_rate))

    def learn(self, rows: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        """Train the discriminator on the agent's fresh steps and as many of the expert's."""
        agent, size = self._executed(rows), self.settings.batch_size
        self._observe(
            self._expert[rng.integers(len(self._expert), size=size)], agent[rng.integers(len(agent), size=size)]
        )
        for _ in range(self.settings.update_per_collect):
            both = [each[rng.integers(len(each), size=size)] for each in (self._expert, agent)]
            metrics = self._update(self.loss, to_tensors(Batch.concatenate(both), self.device))
            yield {name: metrics[name] for name in ("discriminator_loss", "discriminator_accuracy")}

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """The cross-entropy of telling the expert's steps, which are the first half of `batch`, from the agent's."""
        expert, agent = self.discriminator(batch).chunk(2)
        margins = torch.cat([expert, -agent])
        loss = functional.softplus(-margins).mean()
        return loss, {"discriminator_loss": loss, "discriminator_accuracy": (margins > 0).float().mean()}

    @torch.no_grad()
    def bonus(self, batch: Batch) -> Tensor:
        """Each step's reward."""
        reward: Tensor = self.discriminator(to_tensors(self._executed(batch), self.device))
        horizon = 1 / max(1 - self._policy.settings.gamma, 1 / _LONGEST_HORIZON)
        return torch.where(batch.terminated, horizon * reward, reward)

    def state_dict(self) -> dict[str, Any]:
        """Return the discriminator's weights, its optimiser's state, and the dataset's checksums."""
        networks = {"discriminator": self.discriminator.state_dict(), "update": self._update.state_dict()}
        return networks | {"dataset": self._recorded.checksums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._recorded.check_unchanged(state["dataset"])
        self.discriminator.load_state_dict(state["discriminator"])
        self._update.load_state_dict(state["update"])

    def _executed(self, rows: Batch) -> Batch:
        """Arrays of the steps, with each action as the env got it. A raw sample may lie where no recorded one can."""
        steps: Batch = to_arrays(rows.select("obs", "action", "terminated"))
        steps.action = self._env.actions.encode(self._env.actions.decode(steps.action))
        return steps

    def _observe(self, *samples: Batch) -> None:
        obs = network_input(to_tensors(Batch.concatenate(samples).obs, self.device))
        for layer in self.discriminator.modules():
            if isinstance(layer, ObservationNormalizer):
                layer.observe(obs)
