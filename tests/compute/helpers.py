"""Capturing a bare function, and small policies with made-up experience."""

import numpy as np
import torch

from rlpipe.compute.capture.captured import Captured, History
from rlpipe.data import Batch
from rlpipe.policy import (
    BCPolicy,
    C51Policy,
    CQLPolicy,
    DDPGPolicy,
    DiscreteCQLPolicy,
    DiscreteSACPolicy,
    DQNPolicy,
    IMPALAPolicy,
    IQLPolicy,
    IQNPolicy,
    PPGOffPolicy,
    PPOPolicy,
    PQNPolicy,
    SACPolicy,
    TD3BCPolicy,
    TD3Policy,
    TQCPolicy,
)


class Taped(Captured):
    """Runs whichever function of a batch it is given. `reports` has what would be warned of."""

    def __init__(self, compiles=False):
        self.reports = []
        super().__init__(lambda function, batch: function(batch), compiles, self.reports.append, History())


CASES = {
    "dqn": (DQNPolicy, {}, {}),
    "dqn-huber": (DQNPolicy, {"dueling": False, "activation": "silu"}, {"loss": "huber", "target_update_freq": 2}),
    "ppo": (PPOPolicy, {"activation": "tanh", "normalize_obs": True}, {"clip_schedule": "linear"}),
    "ppo-continuous": (PPOPolicy, {"action_space": "continuous", "activation": "elu"}, {"entropy_weight": 0.1}),
    "impala": (IMPALAPolicy, {}, {}),
    "ppg": (PPGOffPolicy, {"activation": "gelu"}, {"aux_freq": 2}),
    "dqn-quantiles": (DQNPolicy, {"num_quantiles": 3}, {}),
    "ppo-recurrent": (PPOPolicy, {"rnn": "gru"}, {"sequence_length": 2, "epoch_per_collect": 2}),
    "sac-continuous": (SACPolicy, {}, {}),
    "td3-continuous": (TD3Policy, {"normalize_obs": True}, {}),
    "c51": (C51Policy, {"n_atom": 5}, {}),
    "iqn": (IQNPolicy, {"num_quantiles": 3}, {}),
    "pqn": (PQNPolicy, {}, {"epoch_per_collect": 1}),
    "discrete-sac": (DiscreteSACPolicy, {}, {}),
    "ddpg-continuous": (DDPGPolicy, {}, {}),
    "tqc-continuous": (TQCPolicy, {"num_quantiles": 4}, {}),
    "bc": (BCPolicy, {}, {}),
    "discrete-cql": (DiscreteCQLPolicy, {}, {}),
    "cql-continuous": (CQLPolicy, {}, {}),
    "iql-continuous": (IQLPolicy, {}, {}),
    "td3bc-continuous": (TD3BCPolicy, {}, {}),
}


def make(case, **options):
    kind, model, learn = CASES[case]
    torch.manual_seed(0)
    model = {"obs_shape": 3, "action_shape": 2, "encoder_hidden_size_list": [16], **model}
    return kind({**options, "model": model, "learn": {"batch_size": 8, **learn}})


def experience(case, rng):
    def noise(*more):
        return rng.normal(size=(5, 4, *more)).astype(np.float32)

    action = noise(2) if "continuous" in case else rng.integers(2, size=(5, 4))
    steps = Batch(obs=noise(3), next_obs=noise(3), action=action, reward=noise(), stream=np.zeros((5, 4), int))
    steps = Batch(steps, terminated=noise() > 1, truncated=noise() > 1, log_prob=noise() - 1)
    if "recurrent" in case:
        steps = Batch(steps, state=noise(16), next_state=noise(16))
    return Batch(steps, value=noise(), advantage=noise(), value_target=noise())


def learn(case, policy, rng, remaining=1.0):
    steps = experience(case, rng)
    rows = steps.flatten()
    data = steps if policy.on_policy else Batch(policy=rows, value=rows) if policy.views else rows
    updates = policy.train_on(data, rng, remaining)
    policy.observe(steps)
    return [{name: float(value) for name, value in metrics.items()} for metrics in updates]
