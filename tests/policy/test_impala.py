"""IMPALA's targets, and its collectors."""

import numpy as np
import pytest
import torch
from torch import nn

import rlpipe
from rlpipe.compute.tensors import CPU, to_tensors
from rlpipe.data import Batch
from rlpipe.model import Categorical
from rlpipe.policy import IMPALAPolicy
from tests.framework.resuming import ALGORITHMS, config
from tests.framework.router.helpers import LOOPBACK
from tests.kit import mean_return


class EvenOdds(nn.Module):
    """Its value is the observation."""

    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(2))

    def forward(self, obs):
        return Categorical(self.logits.expand(len(obs), 2)), nn.functional.dropout(obs[:, 0], 0.5, self.training)


def rollout(**changes):
    rows = Batch(obs=[[0.0], [1]], next_obs=[[1.0], [2]], reward=[1.0, 1], log_prob=np.log([0.25, 1]), action=[0, 1])
    rows = Batch(rows, **{"terminated": [False] * 2, "truncated": [False] * 2, "stream": [0, 0], **changes})
    return to_tensors(rows.map(lambda column: np.array(column)[:, None]), CPU)


@pytest.mark.parametrize(
    ("changes", "targets", "advantages"),
    [
        ({}, [1.75, 1.5], [1.75, 0.5]),
        ({"truncated": [True, False]}, [1.5, 1.5], [1.5, 0.5]),
        ({"terminated": [True, False]}, [1, 1.5], [1, 0.5]),
        ({"action_mask": [[True, True], [False, True]]}, [2, 2], [2, 1]),
    ],
)
def test_the_targets_weigh_each_step_by_the_present_policy_against_the_recorded_one(changes, targets, advantages):
    policy = IMPALAPolicy({"reward_norm": False, "collect": {"discount_factor": 0.5}}, EvenOdds())
    found = policy.targets(rollout(**changes))
    assert (found.value_target.tolist(), found.advantage.tolist()) == (
        pytest.approx(targets),
        pytest.approx(advantages),
    )
    assert ("action_mask" in found) == ("action_mask" in changes)


def test_an_update_favours_the_action_with_the_larger_advantage():
    policy = IMPALAPolicy({"reward_norm": False, "collect": {"discount_factor": 0.5}}, EvenOdds())
    policy.train_on(rollout(), np.random.default_rng(0))
    assert policy.model.logits[0] > 0 > policy.model.logits[1]


@pytest.mark.slow
def test_a_collector_runs_ahead_of_a_slow_learner_but_only_so_far():
    changes = {"policy.collect.batches_ahead": 3, "metrics.every_steps": 16, "policy.eval.evaluator.eval_freq": 0}
    run = rlpipe.train(config(ALGORITHMS["impala"], changes), collectors=1, address=LOOPBACK)
    assert max(row["policy_lag"] for row in run.metrics) == 2 * 2  # two rollouts, of two updates each


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_preset_solves_cartpole_with_collectors():
    run = rlpipe.train("cartpole_impala", collectors=2, address=LOOPBACK, encrypt=True)
    assert run.summary["status"] == "solved" and mean_return(run) > 300
