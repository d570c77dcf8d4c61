"""`env.frame_stack`. Expected stacks are literal, or come from `slow_stacks`."""

from contextlib import closing
from functools import partial
from itertools import pairwise

import minari
import numpy as np
import onnxruntime
import pytest

import rlpipe
from rlpipe import UsageError
from rlpipe.data.batch import Batch, leaves
from rlpipe.envs import EnvOptions, EnvsRestarted, SubprocessEnvManager, VectorEnvManager, make_manager
from rlpipe.envs.options import options_of
from rlpipe.envs.settings import EnvSettings
from rlpipe.run.upgrade import OLDEST_FORMAT, upgrade_config
from tests.envs.batched import Counters
from tests.envs.faulty import Faulty
from tests.envs.helpers import trajectory
from tests.envs.stackable import Drift, FromTen, Noise
from tests.kit import settings
from tests.recorded import loaded, rows_of, two_episodes
from tests.toys import Counter

THREE = EnvOptions(frame_stack=3)


def train(algo="dqn", env=Noise, frames=3, steps=16, **overrides):
    overrides = {"env.env_id": env, "env.frame_stack": frames, "policy.eval.evaluator.eval_freq": 0, **overrides}
    return rlpipe.train(settings(algo, overrides), steps=steps)


def slow_stacks(episode):
    """The stack of three at each step of an episode."""
    return [[episode[max(0, step - back)] for back in (2, 1, 0)] for step in range(len(episode))]


@pytest.mark.parametrize("kind", ["base", "subprocess", "vector"])
def test_a_stack_starts_with_copies_and_ends_with_the_final_observation(kind):
    envs = make_manager({"env_id": FromTen, "frame_stack": 3, "manager": {"type": kind}}, 1)
    first, steps = trajectory(envs, 4)
    assert first.tolist() == [[10, 10, 10]]
    assert [x.next_obs[0].tolist() for x in steps] == [[10, 10, 11], [10, 11, 12], [11, 12, 13], [10, 10, 11]]
    assert [x.obs[0].tolist() for x in steps] == [[10, 10, 11], [10, 11, 12], [10, 10, 10], [10, 10, 11]]


@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize("mode", ["SameStep", "NextStep", "Disabled"])
def test_each_env_of_a_native_vector_has_its_own_stack(mode, tensors):
    with closing(VectorEnvManager(partial(Counters, mode=mode, tensors=tensors), 3, options=THREE)) as envs:
        obs, seen = envs.reset(range(3), tensors=tensors), [[], [], []]
        for _ in range(12):
            step = envs.step(np.zeros(3, int))
            assert isinstance(step.obs, np.ndarray) != tensors
            for env in range(3):
                if step.valid is None or step.valid[env]:
                    seen[env].append((obs[env].tolist(), step.next_obs[env].tolist()))
                else:
                    assert step.next_obs[env].tolist() == [0, 0, 0]
            obs = step.obs
    for env, pairs in enumerate(seen):
        stacks = slow_stacks(range(3 + env))
        assert pairs[:8] == (4 * list(pairwise(stacks)))[:8]


def test_a_restarted_env_starts_a_new_stack_and_the_others_keep_theirs():
    factories = [Faulty, partial(Faulty, "raise", once=True)]
    with closing(SubprocessEnvManager(factories, {"workers": 2, "max_restarts": 1}, options=THREE)) as envs:
        envs.reset([0, 1])
        with pytest.raises(EnvsRestarted) as restart:
            for _ in range(7):
                envs.step(np.zeros(2, int))
        assert restart.value.obs.tolist() == [[4, 5, 6], [0, 0, 0]]
        assert envs.step(np.zeros(2, int)).obs.tolist() == [[5, 6, 7], [0, 0, 1]]


def test_every_part_of_a_dict_is_stacked_but_the_action_mask():
    section = {"env_id": Noise, "kwargs": {"kind": "parts"}}
    (first, single), (_, stacked) = (trajectory(make_manager({**section, "frame_stack": n}, 2), 2) for n in (1, 3))
    frames, stack = [first.obs, *(step.obs.obs for step in single)], stacked[-1].obs
    for name in ("camera", "colour", "grid"):
        np.testing.assert_array_equal(stack.obs[name], np.concatenate([x[name] for x in frames], 1), strict=True)
    assert stack.obs.camera.shape == (2, 3, 6, 6)
    np.testing.assert_array_equal(stack.obs.action_mask, frames[-1].action_mask)
    np.testing.assert_array_equal(stack.action_mask, single[-1].obs.action_mask)


RECURRENT = {"policy.model.rnn": "lstm", "policy.learn.sequence_length": 2}


@pytest.mark.parametrize(("kind", "more"), [("vector", RECURRENT), ("pixels", {}), ("parts", {})])
def test_a_loaded_policy_sees_the_stacks_that_training_saw(kind, more):
    policy = rlpipe.load_policy(train("ppo", **{"env.kwargs.kind": kind}, **more))
    actor, env = policy.policy.eval_mode, Noise(kind)
    with closing(make_manager({"env_id": Noise, "kwargs": {"kind": kind}, "frame_stack": 3}, 1)) as envs:
        for seed in range(2):
            stack, obs, memory = envs.reset([seed]), env.reset(seed=seed)[0], actor.first_memory(1)
            policy.reset()
            for _ in range(5):
                inputs = Batch(envs.description.inputs(stack) | memory)
                value = policy._run(policy.policy.inspect, inputs)["value"][0]
                outputs = policy.inspect(obs)
                assert outputs["value"] == pytest.approx(value * (policy.policy.reward_scale.critic_unit or 1))
                assert outputs.keys() == {"probabilities", "value"}
                chosen = actor(inputs)
                assert policy.act(obs) == chosen["action"][0]
                step, obs = envs.step(chosen["action"]), env.step(0)[0]
                stack, memory = step.obs, actor.next_memory(chosen, step)


def test_each_episode_that_is_served_has_a_state_of_its_own():
    policy = rlpipe.load_policy(train(env=Counter))
    one, other = policy.new_state(), policy.new_state()
    assert one.tolist() == [0, 0, 0]
    policy.act([5], state=one, sample=True)
    policy.act_batch([[6], [0]], states=[one, other])
    assert (one.tolist(), other.tolist()) == ([1, 5, 6], [1, 0, 0])
    with pytest.raises(UsageError, match="stacks observations; pass states="):
        policy.act_batch([[1]])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "more"), [("vector", RECURRENT), ("parts", {})])
def test_an_exported_policy_stacks_as_a_loaded_one_does(kind, more):
    policy = rlpipe.load_policy(train("ppo", **{"env.kwargs.kind": kind}, **more))
    session, env = onnxruntime.InferenceSession(policy.export("policy.onnx")), Noise(kind)
    env.reset(seed=0)
    states, exported = np.zeros((2, 3, len(policy.new_state())), np.float32)
    for step in range(6):
        states[step % 3] = exported[step % 3] = 0
        batch = [env.observe() for _ in range(3)]
        obs = Batch.stack([Batch(obs=each) for each in batch])
        actions, exported = session.run(None, {**dict(leaves(obs)), "state": exported})
        assert actions.tolist() == policy.act_batch(batch, states=list(states))
        np.testing.assert_allclose(exported, states, atol=1e-3)


def test_stacking_reveals_a_hidden_velocity_to_training_evaluation_and_collect():
    learning = {"policy.collect.n_sample": 128, "policy.learn.batch_size": 64, "policy.learn.epoch_per_collect": 8}
    learning |= {"policy.learn.learning_rate": 0.01, "policy.collect.discount_factor": 0.1}
    alone, stacked = (train("ppo", Drift, frames, 2048, **learning) for frames in (1, 2))
    assert rlpipe.evaluate(alone, env=Drift, episodes=20).mean_return < 6.5
    assert rlpipe.evaluate(stacked, env=Drift, episodes=20).mean_return > 8.5

    rlpipe.collect(stacked, dataset="test/drift-v0", episodes=20)
    episodes = list(minari.load_dataset("test/drift-v0"))
    assert episodes[0].observations.shape == (11, 1) and np.mean([x.rewards.sum() for x in episodes]) > 8.5
    assert rows_of(loaded("test/drift-v0", env=None)).obs.shape == (200, 2)


@pytest.mark.parametrize("env", [None, "tests.toys:Counter-v0"])
@pytest.mark.parametrize("chunk_bytes", [1, 2**20])
def test_a_dataset_is_stacked_within_episodes(env, chunk_bytes, monkeypatch):
    monkeypatch.setattr("rlpipe.data.datasets.d4rl.CHUNK_BYTES", chunk_bytes)
    np.savez("data.npz", **two_episodes())
    rows = rows_of(loaded("data.npz", env, frame_stack=3))
    assert rows.obs.tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [0, 0, 0], [0, 0, 1]]
    assert rows.next_obs.tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 1], [0, 1, 2]]


def test_no_stack_spans_a_gap_in_a_dataset_and_shuffled_rows_are_refused(caplog):
    np.savez("gap.npz", **two_episodes(observations=np.array([[0], [1], [7], [0], [1]], np.float32)))
    assert rows_of(loaded("gap.npz", frame_stack=2)).obs[2].tolist() == [7, 7]
    assert "so a new stack starts there" in caplog.text
    np.savez("shuffled.npz", **two_episodes(observations=np.array([[2], [0], [1], [1], [0]], np.float32)))
    with pytest.raises(UsageError, match="store each episode's steps in order"):
        loaded("shuffled.npz", frame_stack=2)


def test_hindsight_keeps_goals_single():
    run = train(
        env="tests.goals:Reach", algo="sac", steps=200, **{"policy.her": True, "policy.random_collect_size": 99}
    )
    env = rlpipe.load_policy(run).env
    single, stacked = env.frame.zeros(1), env.observations.zeros(1)
    assert run.summary["train_iter"] > 0 and stacked.observation.size == 3 * single.observation.size
    assert stacked.desired_goal.shape == stacked.achieved_goal.shape == single.desired_goal.shape


def test_weights_refuse_another_stack():
    run = train(**{"env.eval_env_id": Noise, "policy.eval.evaluator.eval_freq": 1})
    with pytest.raises(UsageError, match=r"has env\.frame_stack 3, but .* has 2; set it to 3"):
        rlpipe.evaluate(run, overrides={"env.frame_stack": 2})
    with pytest.raises(UsageError, match=r"in init_from.* has env\.frame_stack 3, but .* has 1; set it to 3"):
        train(frames=None, **{"policy.init_from": str(run.path)})
    assert train(**{"policy.init_from": str(run.path)}).summary["env_step"] == 16


def test_check_finds_nothing_wrong_with_a_stacked_env():
    report = rlpipe.check_env(Drift, seconds=0.05, overrides={"env.frame_stack": 3})
    assert report.errors == report.warnings == []


def test_envs_that_cannot_be_stacked_are_refused():
    with pytest.raises(UsageError, match="frame_stack is for a single agent"):
        train("mappo", "tests.teams:Comings")
    with pytest.raises(UsageError, match="nothing to stack"):
        train(env="tests.goals:Reach", algo="sac", **{"env.obs_keys": ["achieved_goal", "desired_goal"]})


def test_atari_is_not_stacked_twice():
    assert options_of(EnvSettings(env_id="ALE/Pong-v5", frame_stack=4)).frame_stack == 1


@pytest.mark.parametrize(("env_id", "kept"), [("ALE/Pong-v5", 4), (None, None)])
def test_an_older_run_that_ignored_the_key_still_does(env_id, kept):
    config = {"env": {"env_id": env_id, "frame_stack": 4, "channel_axis": "auto"}}
    upgrade_config(config, OLDEST_FORMAT)
    assert config["env"]["frame_stack"] == kept
