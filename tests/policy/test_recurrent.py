import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

import rlpipe
from rlpipe import UsageError
from rlpipe.framework.middleware import gae_estimator, multistep_trainer
from rlpipe.model import VAC, Recurrent
from rlpipe.policy import PPOPolicy, estimate_advantages
from tests.kit import settings
from tests.policy.helpers import config, record_updates, run
from tests.toys import Counter


class Recall(gymnasium.Env):
    """Shows one of two cues, then nothing for three steps, and pays 1 for naming the cue."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.count = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.count += 1
        ended = self.count == 5
        return np.float32([0, self.count == 4]), float(ended and action == self.cue), ended, False, {}


class RecallAmongLegal(Recall):
    """In a Dict, and with a third action that is never legal."""

    observation_space = spaces.Dict(cue=Recall.observation_space, count=spaces.Discrete(6))
    action_space = spaces.Discrete(3)

    def reset(self, **arguments):
        return {"cue": super().reset(**arguments)[0], "count": 0}, {"action_mask": [1, 1, 0]}

    def step(self, action):
        assert action != 2
        cue, *outcome, _ = super().step(action)
        return {"cue": cue, "count": self.count}, *outcome, {"action_mask": [1, 1, 0]}


gymnasium.register("Recall-v0", Recall)
gymnasium.register("RecallAmongLegal-v0", RecallAmongLegal)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_sequences_equal_torchs_own_network_and_restart_where_unlinked(kind):
    torch.manual_seed(0)
    layer, whole = Recurrent(kind, 3), getattr(torch.nn, kind.upper())(3, 3)
    whole.load_state_dict({f"{name}_l0": value for name, value in layer.cell.state_dict().items()})
    features, linked = torch.randn(8, 3, requires_grad=True), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 1]]).bool()
    state = torch.randn(8, layer.state_size)
    state[[0, 4, 6]] = 0
    expected = torch.cat([whole(part)[0] for part in features.split([4, 2, 2])])
    found = layer(features, state, linked)[0]
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each[[3, 7]].sum(), features) for each in (found, expected)))


@pytest.mark.parametrize(("rnn", "shared"), [("gru", True), ("lstm", False)])
def test_learning_sees_the_states_that_acting_saw(rnn, shared):
    learn = {
        "batch_size": 32,
        "sequence_length": 4,
        "epoch_per_collect": 1,
        "learning_rate": 1e-12,
        "value_norm": False,
    }
    cfg = config("ppo", tape=False, learn=learn, collect={"n_sample": 14, "discount_factor": 1, "gae_lambda": 0})
    torch.manual_seed(0)
    policy = PPOPolicy(
        cfg.policy, VAC(1, 2, rnn=rnn, share_encoder=shared, encoder_hidden_size_list=[8], activation="tanh")
    )
    for parameter in policy.model.parameters():
        parameter.data.normal_()
    updates = record_updates(policy, "loss")
    later = gae_estimator(cfg, policy), multistep_trainer(policy)
    first, second = run(cfg, policy, [lambda: Counter(3), lambda: Counter(5, terminates=True)], *later, iterations=2)

    steps = second.trajectories
    assert (~steps.state.any(2)).tolist() == (steps.obs[..., 0] == 0).tolist()
    assert np.array_equal(steps.state[0], first.trajectories.next_state[-1])
    assert second.train_output["approx_kl"] == pytest.approx(0, abs=1e-6)
    assert estimate_advantages(policy, steps, revalue=True).value == pytest.approx(steps.value, abs=1e-5)
    assert len(updates[1][1].action) == 16  # 14 rows, and 2 again to fill the last sequence

    state = torch.zeros(1, policy.state_size)
    for count in range(4):
        _, value, state = policy.model(torch.tensor([[float(count)]]), state)
    assert first.trajectories.value_target[2, 0] == pytest.approx(1 + value.item(), abs=1e-5)


def test_a_batch_must_hold_whole_sequences():
    with pytest.raises(UsageError, match="multiple of sequence_length"):
        PPOPolicy({"learn": {"batch_size": 40}}, VAC(1, 2, rnn="gru"))


def recalling(rnn, env_id):
    learn = {"batch_size": 80, "sequence_length": 10, "epoch_per_collect": 4, "learning_rate": 0.01}
    model = {"rnn": rnn, "encoder_hidden_size_list": [16], "activation": "tanh"}
    overrides = {"env.env_id": env_id, "env.collector_env_num": 16, "policy.collect.n_sample": 160}
    return settings("ppo", overrides | {"policy.learn": learn, "policy.model": model})


@pytest.mark.slow
def test_memory_masks_and_dicts_reach_the_learner_from_other_processes():
    overrides = {"policy.eval.evaluator.eval_freq": 40, "env.n_evaluator_episode": 20, "metrics.every_steps": 1}
    cfg = recalling("gru", f"{__name__}:RecallAmongLegal-v0")
    result = rlpipe.train(cfg, overrides=overrides, steps=4800, collectors=1)
    assert result.summary["best_eval_return"] == 1
    assert 0 < max(row.get("entropy", 0) for row in result.metrics) < 0.7  # log(2), of the legal actions alone


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("rnn", "least", "most"), [("gru", 1, 1), ("lstm", 1, 1), (None, 0.3, 0.7)])
def test_only_a_recurrent_policy_recalls_the_cue(rnn, least, most):
    result = rlpipe.train(recalling(rnn, "Recall-v0"), steps=4800)
    assert least <= rlpipe.evaluate(result.path, episodes=60, checkpoint="last").mean_return <= most

    env, policy, total = Recall(), rlpipe.load_policy(result.path, checkpoint="last"), 0
    for seed in range(60):
        obs, ended = env.reset(seed=seed)[0], False
        policy.reset()
        while not ended:
            obs, reward, ended, *_ = env.step(policy.act(obs))
            total += reward
    assert least <= total / 60 <= most
