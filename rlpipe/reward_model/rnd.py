"""Random network distillation (Burda et al., 2019): an exploration bonus for observations that are new."""

import logging
from collections.abc import Iterator, Mapping
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.data import Batch
from rlpipe.functional import distillation_error
from rlpipe.model import ModelSettings, ObservationNormalizer, make_encoder
from rlpipe.policy import LearnSettings, Metrics, RNDSettings, UpdateStep, minibatches, network_input
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

_NOT_HONOURED = "obs_norm", "extrinsic_reward_norm"  # DI-engine's keys that start so give a warning
_FEATURES = 32
_MEMORY = 1000  # observations, over which the mean error is taken
_LARGEST_BONUS = 10.0  # times the mean


class RndRewardModel:
    """Random network distillation (RND): an intrinsic reward from the error in predicting a fixed random network.

    `config` has the keys of `policy.rnd_exploration`, and `obs_shape`. DI-engine's `reward_model` section works too.
    `reward_trainer` trains it, and `reward_estimator` or `OffPolicyLearner` adds its bonus to the rewards.
    """

    averages_gradients = True

    def __init__(self, config: Mapping[str, Any], device: str | torch.device = "cpu") -> None:
        given = dict(config)
        shape, weight = given.pop("obs_shape", None), given.pop("intrinsic_reward_weight", None)
        if shape is None or given.pop("intrinsic_reward_type", "add") != "add":
            raise UsageError("RndRewardModel's config needs obs_shape, and its intrinsic_reward_type can only be add")
        self.settings = s = RNDSettings.parse({"weight": 0.01 if weight is None else weight, **given}, "reward_model")
        unused = sorted((s.model_extra or {}).keys() - {"type", "cfg_type"})
        if unknown := [key for key in unused if not key.startswith(_NOT_HONOURED)]:
            known = ", ".join(["obs_shape", *RNDSettings.model_fields])
            raise UsageError(f"RndRewardModel has no setting {', '.join(unknown)}; it has {known}")
        if unused:
            log.warning("RndRewardModel does not use these settings: %s", ", ".join(unused))
        self._shape = ModelSettings.parse({"obs_shape": shape}, "reward_model").obs_shape
        self.device, self.networks = torch.device(device), nn.ModuleDict()
        for name in ("target", "predictor"):
            encoder, width = make_encoder(shape, encoder_hidden_size_list=s.hidden_size_list, normalize_obs=True)
            self.networks[name] = nn.Sequential(encoder, nn.Linear(width, _FEATURES))
        self.networks.register_buffer("mean_error", torch.zeros(()))
        self.networks.to(self.device)
        self._update = UpdateStep(self.networks["predictor"], LearnSettings(learning_rate=s.learning_rate))

    def error(self, obs: Any) -> Tensor:
        """The predictor's mean squared error for each observation, as `[batch]`."""
        return distillation_error(*(self.networks[name](network_input(obs)) for name in ("predictor", "target")))

    @torch.no_grad()
    def bonus(self, batch: Batch) -> Tensor:
        """Each row's intrinsic reward: `weight` times the ratio of `next_obs`'s error to the mean, capped at 10."""
        if not self._update.steps:
            raise UsageError(
                "Nothing has trained this RndRewardModel; add reward_trainer(cfg, reward_model) after the collector"
            )
        relative = self.error(batch.next_obs) / self.networks.get_buffer("mean_error").clamp(min=1e-12)
        return self.settings.weight * relative.clamp(max=_LARGEST_BONUS)

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """The predictor's mean error on `batch.next_obs`, and the metric `rnd_loss`."""
        loss = self.error(batch.next_obs).mean()
        return loss, {"rnd_loss": loss}

    def learn(self, rows: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        """Train the predictor on fresh transitions, and yield the metrics of each update."""
        if isinstance(obs := rows.next_obs, Tensor) and list(obs.shape[1:]) != self._shape:
            raise UsageError(f"RndRewardModel's obs_shape is {self._shape}; set it to the env's, {list(obs.shape[1:])}")
        for layer in self.networks.modules():
            if isinstance(layer, ObservationNormalizer):
                layer.observe(network_input(rows.next_obs))
        epochs = (minibatches(x, self.settings.batch_size, rng) for x in repeat(rows.select("next_obs")))
        for batch in islice(chain.from_iterable(epochs), self.settings.update_per_collect):
            metrics, mean = self._update(self.loss, batch), self.networks.get_buffer("mean_error")
            mean.lerp_(metrics["rnd_loss"], max(1 / self._update.steps, min(1, len(batch) / _MEMORY)))
            yield {"rnd_loss": metrics["rnd_loss"]}

    def state_dict(self) -> dict[str, Any]:
        """Return the state of both networks and of the optimiser."""
        return {"networks": self.networks.state_dict(), "update": self._update.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.networks.load_state_dict(state["networks"])
        self._update.load_state_dict(state["update"])
