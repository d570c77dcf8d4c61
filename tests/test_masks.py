"""Action masks, from the env to the loss and to `load_policy`."""

import math
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rlpipe
from rlpipe import RunError, UsageError
from rlpipe.data import Batch, ReplayBuffer
from rlpipe.envs import SerialEnvManager, VectorEnvManager
from rlpipe.framework.middleware import data_pusher
from rlpipe.policy import DQNPolicy, PPOPolicy
from rlpipe.recipes import pipeline
from tests import kit
from tests.kit import settings
from tests.policy.helpers import FixedQ, ValueIsObs, config, run, tensors
from tests.toys import Counter

TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi"))


class Strict(gymnasium.Wrapper):
    """Raises at an illegal action."""

    def reset(self, **arguments):
        obs, self.info = self.env.reset(**arguments)
        return obs, self.info

    def step(self, action):
        assert self.info["action_mask"][action], f"{action} is illegal"
        *outcome, self.info = self.env.step(action)
        return *outcome, self.info


class Rotating(Counter):
    """Only the action `count % 3` is legal, and nothing at the end."""

    action_space = spaces.Discrete(3)

    def mask(self):
        return (np.arange(3) == self.count % 3) & (self.count < self.length)

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"action_mask": self.mask()}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": self.mask()}


class MaskInObservation(Counter):
    """Two choices, each with one legal option."""

    observation_space = spaces.Dict(count=Counter.observation_space, action_mask=spaces.MultiBinary(5))
    action_space = spaces.MultiDiscrete([2, 3])

    def observe(self):
        mask = np.int8(np.append(np.arange(2) == self.count % 2, np.arange(3) == self.count % 3))
        return {"count": super().observe(), "action_mask": mask}

    def step(self, action):
        assert action.tolist() == [self.count % 2, self.count % 3]
        return super().step(action)


gymnasium.register("MaskInObservation-v0", MaskInObservation)


@pytest.mark.parametrize(("double", "online"), [(False, [0, 0]), (True, [0, 50])])
def test_a_dqn_target_ignores_a_masked_action(double, online):
    policy = DQNPolicy({"discount_factor": 0.9, "learn": {"double": double}}, FixedQ(1, 100))
    policy.model.q.data.copy_(torch.tensor(online))
    batch = tensors(next_obs=[[0.0]], reward=[0.0], terminated=[False], next_action_mask=[[True, False]])
    assert policy.target(batch).item() == pytest.approx(0.9)


def test_ppos_loss_sees_only_the_legal_actions():
    policy = PPOPolicy({}, ValueIsObs((0.1, 0.3, 0.6)))
    row = {"obs": [[0.0]], "action": [1], "log_prob": [math.log(0.75)], "advantage": [1.0], "value_target": [0.0]}
    loss, metrics = policy.loss(Batch(tensors(**row, action_mask=[[True, True, False]]), clip=0.2))
    assert metrics["approx_kl"].item() == pytest.approx(0, abs=1e-6)
    assert metrics["entropy"].item() == pytest.approx(0.5623, abs=1e-4)
    assert torch.autograd.grad(loss, policy.model.logits)[0].tolist() == pytest.approx([0.25, -0.25, 0], abs=1e-6)


@pytest.mark.parametrize("algo", ["ppo", "ppg"])
def test_a_policy_with_one_legal_action_has_nothing_to_learn(algo):
    overrides = {"env.env_id": "MaskInObservation-v0"} | ({"policy.learn.aux_freq": 1} if algo == "ppg" else {})
    metrics = kit.run(*pipeline(*kit.build(algo, overrides)))[0].train_output
    assert (metrics["entropy"], metrics["approx_kl"], metrics.get("cloning_loss", 0)) == (0, 0, 0)


def test_exploration_is_uniform_over_the_legal_actions():
    inputs = Batch(obs=np.zeros((6000, 1)), eps=np.asarray(0.5), action_mask=np.tile([True, False, True], (6000, 1)))
    action = DQNPolicy({}, FixedQ(1, 5, 2)).collect_mode(inputs, torch.Generator().manual_seed(0))["action"]
    assert np.bincount(action) / 6000 == pytest.approx([0.25, 0, 0.75], abs=0.02)


def test_an_n_step_sample_has_the_mask_of_its_last_observation():
    cfg, buffer = config("dqn", collect={"n_sample": 4}), ReplayBuffer(10)
    run(cfg, DQNPolicy(cfg.policy, FixedQ(0, 0, 0)), [lambda: Rotating(4)], data_pusher(cfg, buffer))
    rows = buffer.take(np.arange(4), nstep=2)
    assert rows.action.tolist() == rows.action_mask.argmax(1).tolist() == [0, 1, 2, 0]
    assert rows.next_action_mask.tolist() == [[0, 0, 1], [1, 0, 0], [1, 1, 1], [1, 1, 1]]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_gives_each_envs_own_mask(mode):
    envs = VectorEnvManager(lambda n: SyncVectorEnv([lambda: Rotating(2), lambda: Rotating(5)], autoreset_mode=mode), 2)
    with closing(envs):
        envs.reset([0, 1])
        steps = [envs.step(np.zeros(2, int)) for _ in range(3)]
    assert [step.obs.action_mask.argmax(1).tolist() for step in steps] == [[1, 1], [0, 2], [1, 0]]
    assert steps[1].next_obs.action_mask.tolist() == [[1, 1, 1], [0, 0, 1]]


@pytest.mark.parametrize("algo", ["dqn", "ppo", "ppg"])
def test_a_mask_in_a_dict_observation_binds_each_choice(algo):
    result = rlpipe.train(settings(algo, {"env.env_id": "MaskInObservation-v0"}), steps=64)
    obs = {"count": np.zeros(1), "action_mask": np.int8([0, 1, 0, 0, 1])}
    assert rlpipe.load_policy(result.path).act(obs).tolist() == [1, 2]
    with pytest.raises(UsageError, match="allows nothing"):
        rlpipe.load_policy(result.path).act(obs | {"action_mask": np.int8([0, 0, 1, 1, 1])})


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (lambda env: [env.count < 1] * 3, RunError, "Env 0 .* allows nothing"),
        (lambda env: [1, 1], UsageError, "has 2 entries.* 3 options"),
    ],
)
def test_a_bad_mask_is_explained(mask, error, message):
    with (
        closing(SerialEnvManager([type("Bad", (Rotating,), {"mask": mask})])) as envs,
        pytest.raises(error, match=message),
    ):
        envs.reset([0])
        envs.step(np.zeros(1, int))


def test_a_mask_that_reset_lacks_is_not_ignored():
    with closing(SerialEnvManager([type("Late", (Rotating,), {"reset": Counter.reset})])) as envs:
        envs.reset([0])
        with pytest.raises(UsageError, match="add it to that of reset"):
            envs.step(np.zeros(1, int))


@pytest.mark.exhaustive_after_first
@pytest.mark.slow
@pytest.mark.parametrize("preset", ["taxi_dqn", "taxi_ppo"])
def test_taxi_is_learned_without_one_illegal_action(preset):
    result = rlpipe.train(preset, overrides={"env.wrappers": [f"{__name__}:Strict"]})
    assert result.summary["status"] == "solved"
    assert np.median(rlpipe.evaluate(result.path, episodes=21).returns) > 0  # the passenger arrives within 20 steps
    env, policy = Strict(gymnasium.make(TAXI)), rlpipe.load_policy(result.path)
    obs, info = env.reset(seed=0)
    with pytest.raises(UsageError, match=r"act\(observation, info\)"):
        policy.act(obs)
    for _ in range(5):
        obs, *_, info = env.step(policy.act(obs, info))
