"""Predict an env's next step from random play. The targets are each entry's change, and then the reward."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from rlpipe.compute.threads import torch_threads
from rlpipe.envs.spaces.records import Array
from rlpipe.tools.diagnosis.play import Trace

LAGS = 3
"""The earlier steps in a history."""

_SIGNIFICANT = 5.0  # standard errors; high, since thousands of correlations are tested
_MOST_INPUTS = 16  # entries of the observation, and of the action, whose products are tested
_FEATURES, _RIDGE = 96, 1e-4
_TRAINING_SHARE = 0.7


class Samples(NamedTuple):
    """Standardised columns, with a row for each step that has a whole history and does not end its episode."""

    present: Array
    """The observation and the action."""
    history: Array
    """The changes that led to the observation, and by default the earlier actions."""
    targets: Array

    @classmethod
    def of(cls, traces: list[Trace], earlier_actions: bool = True) -> "Samples":
        present, history, targets = [], [], []
        for trace, action in zip(traces, _action_features(traces), strict=True):
            now, changes = np.arange(LAGS, len(trace) - 1), np.diff(trace.obs, axis=0)
            present.append(np.hstack([trace.obs[now], action[now]]))
            parts = [changes, action] if earlier_actions else [changes]
            history.append(np.hstack([part[now - lag] for lag in range(1, LAGS + 1) for part in parts]))
            targets.append(np.column_stack([changes[now], trace.reward[now]]))
        joined = np.concatenate(targets)
        if len(joined):  # or a few jumps would be all of the variance
            joined = joined.clip(*np.quantile(joined, [0.01, 0.99], axis=0))
        return cls(*map(_standardized, (np.concatenate(present), np.concatenate(history), joined)))

    @property
    def split(self) -> int:
        """The first row that is held out. Rows stay in order, so most held-out episodes are new ones."""
        return int(_TRAINING_SHARE * len(self.targets))


def follows_actions(traces: list[Trace]) -> Array:
    """For each target, whether it is correlated with a recent action, alone or times an entry of the observation.

    Random actions are independent of the past, so a correlation is an effect, and each sum below is a martingale.
    """
    targets = _standardized(np.concatenate([np.column_stack([np.diff(x.obs, axis=0), x.reward]) for x in traces]))
    actions = _standardized(np.concatenate(_action_features(traces)))[:, :_MOST_INPUTS]
    obs = _standardized(np.concatenate([trace.obs[:-1] for trace in traces]))[:, :_MOST_INPUTS]
    causes = (actions[:, :, None] * np.column_stack([np.ones(len(obs)), obs])[:, None]).reshape(len(obs), -1)
    found = np.zeros(targets.shape[1], bool)
    for lag in range(min(LAGS + 1, len(causes))):
        earlier, later = causes[: len(causes) - lag], targets[lag:]
        found |= ((earlier.T @ later) ** 2 > _SIGNIFICANT**2 * (earlier.T**2 @ later**2)).any(0)
    return found


def linear_errors(data: Samples) -> tuple[Array, Array]:
    """The share of each target's variance that ridge regression on random features leaves, without and with history."""
    rng = np.random.default_rng(0)

    def expanded(inputs: Array) -> Array:
        weights = rng.normal(0, inputs.shape[1] ** -0.5, (inputs.shape[1], _FEATURES))
        return np.maximum(inputs @ weights + rng.normal(size=_FEATURES), 0)

    present = np.column_stack([np.ones(len(data.present)), data.present])
    alone = np.hstack([present, expanded(data.present)])
    linear = np.hstack([present, data.history])
    both = np.hstack([alone, data.history, expanded(np.hstack([data.present, data.history]))])
    errors = [_ridge_errors(features, data) for features in (present, alone, linear, both)]
    return np.minimum(*errors[:2]), np.minimum(*errors[2:])


def network_errors(data: Samples, chosen: Array) -> Array:
    """The share of each chosen target's variance that a small network leaves, without history."""
    inputs, targets = (torch.as_tensor(each, dtype=torch.float32) for each in (data.present, data.targets[:, chosen]))
    errors = np.ones(targets.shape[1])
    with torch.random.fork_rng(devices=[]), torch_threads(1), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        layers = nn.Linear(inputs.shape[1], 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, len(errors))
        network = nn.Sequential(*layers)
        optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
        for update in range(1, 501):
            rows = torch.randint(data.split, (128,))
            optimizer.zero_grad()
            torch.autograd.backward((network(inputs[rows]) - targets[rows]).square().mean())
            optimizer.step()
            if update % 50 == 0:
                predicted = network(inputs[data.split :]).numpy(force=True)
                errors = np.minimum(errors, _unexplained(predicted, data.targets[data.split :, chosen]))
    return errors


def _ridge_errors(features: Array, data: Samples) -> Array:
    seen, split = features[: data.split], data.split
    weights = np.linalg.solve(seen.T @ seen + _RIDGE * split * np.eye(seen.shape[1]), seen.T @ data.targets[:split])
    return _unexplained(features[split:] @ weights, data.targets[split:])


def _unexplained(predicted: Array, targets: Array) -> Array:
    """The mean squared error as a share of the variance, or 0 for a target that hardly varies in these rows."""
    variance = targets.var(0)
    return np.where(variance > 0.01, ((predicted - targets) ** 2).mean(0) / np.maximum(variance, 0.01), 0)


def _action_features(traces: list[Trace]) -> list[Array]:
    """Each episode's actions, with a column for each option of a choice that has few."""
    actions = np.concatenate([trace.action for trace in traces])
    columns = []
    for column in actions.T:
        options = np.unique(column)
        columns.append(column[:, None] == options if 2 < len(options) <= _MOST_INPUTS else column[:, None])
    return np.split(np.hstack(columns).astype(float), np.cumsum([len(trace) for trace in traces])[:-1])


def _standardized(columns: Array) -> Array:
    if not len(columns):
        return columns
    varies = np.ptp(columns, axis=0) > 1e-5 * np.abs(columns).max(0)  # by more than float32's rounding
    return np.where(varies, (columns - columns.mean(0)) / np.where(varies, columns.std(0), 1), 0)
