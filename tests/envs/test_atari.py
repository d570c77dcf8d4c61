import logging
import subprocess
import sys
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import rlpipe
from rlpipe import UsageError
from rlpipe.config import compile_config, load_config
from rlpipe.data import Batch, ReplayBuffer
from rlpipe.envs import AtariEnv, EnvOptions
from rlpipe.envs.factory import make_env, make_manager
from rlpipe.envs.managers.runner import EnvRunner
from tests.envs.helpers import assert_same_trajectory, trajectory
from tests.memory import allocated_bytes

PONG, BREAKOUT, INVADERS = (f"{game}NoFrameskip-v4" for game in ("Pong", "Breakout", "SpaceInvaders"))


def manager(env_id, kind="base", count=1, training=False, **more):
    return make_manager({"env_id": env_id, "manager": {"type": kind}, **more}, count, evaluation=not training)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("env_id", "kwargs", "noop_max", "stack", "steps"),
    [
        (PONG, {}, 30, 4, 1200),
        (BREAKOUT, {}, 30, 4, 700),
        (BREAKOUT, {"max_num_frames_per_episode": 203}, 0, 2, 120),
        (INVADERS, {"max_num_frames_per_episode": 402, "full_action_space": True}, 1, 1, 250),
        ("ALE/Breakout-v5", {}, 30, 4, 500),
    ],
)
def test_frames_match_gymnasiums_wrappers_across_games(env_id, kwargs, noop_max, stack, steps):
    ours = AtariEnv({"env_id": env_id, "kwargs": kwargs, "noop_max": noop_max, "frame_stack": stack})
    theirs = FrameStackObservation(AtariPreprocessing(gymnasium.make(env_id, frameskip=1, **kwargs), noop_max), stack)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert np.array_equal(ours.reset(seed=3)[0], theirs.reset(seed=3)[0])
    games, sticky = 0, env_id.endswith("v5")
    for action in np.random.default_rng(0).integers(ours.action_space.n, size=steps):
        step, expected = ours.step(action), theirs.step(action)
        assert np.array_equal(step[0], expected[0]) and step[1:4] == expected[1:4]
        if step[2] or step[3]:
            games += 1
            seed = int(theirs.np_random.integers(2**31)) if sticky else None  # we seed sticky actions for each game
            assert np.array_equal(ours.reset()[0], theirs.reset(seed=seed)[0])
    assert games


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", ["base", "vector"])
def test_training_clips_rewards_and_ends_at_each_life_but_reports_the_whole_true_game(kind):
    train, evaluate = (trajectory(manager(INVADERS, kind, training=training), 800)[1] for training in (True, False))
    end = next(t for t, step in enumerate(evaluate) if step.episodes) + 1
    rewards = np.array([step.reward[0] for step in evaluate[:end]])
    assert rewards.max() > 1
    assert [step.reward[0] for step in train[:end]] == np.sign(rewards).tolist()
    assert [sum(step.terminated[0] for step in steps[:end]) for steps in (train, evaluate)] == [3, 1]
    for steps in (train, evaluate):
        assert [step.episodes for step in steps[:end] if step.episodes] == [{0: (rewards.sum(), end, {})}]
    assert all(
        np.array_equal(a.next_obs[0, -1], b.next_obs[0, -1]) for a, b in zip(train[: end - 1], evaluate, strict=False)
    )


def test_only_a_reset_after_the_last_life_is_real_and_no_stack_crosses_a_life():
    runner, between_lives = EnvRunner(lambda: AtariEnv({"env_id": BREAKOUT, "is_train": True}), EnvOptions()), []
    runner.reset(0)
    while len(between_lives) < 6:
        final, *_, over = runner.step(1)
        if over:
            between_lives.append(runner.between_lives)
            first = runner.reset()
            assert (first == (final[-1] if between_lives[-1] else first[-1])).all()
    assert between_lives == [True, True, True, True, False, True]


def test_a_game_depends_on_nothing_but_np_random_and_the_actions():
    used, fresh = (AtariEnv({"env_id": INVADERS}) for _ in range(2))
    used.reset(seed=1)
    for action in np.random.default_rng(0).integers(6, size=150):
        used.step(action)
    fresh.np_random.bit_generator.state = used.np_random.bit_generator.state
    assert np.array_equal(used.reset()[0], fresh.reset()[0])
    for action in np.random.default_rng(1).integers(6, size=150):
        assert np.array_equal(used.step(action)[0], fresh.step(action)[0])


def test_auto_fire_serves_every_ball_for_a_policy_that_never_does():
    env = AtariEnv({"env_id": BREAKOUT, "auto_fire": True})
    env.reset(seed=0)
    assert any(env.step(0)[2] for _ in range(1000))


def test_workers_play_the_same_games():
    ours, theirs = (trajectory(manager(BREAKOUT, kind, 2, training=True), 260) for kind in ("subprocess", "base"))
    assert_same_trajectory(ours, theirs)
    assert any(step.episodes for step in ours[1])


@pytest.mark.parametrize("kind", ["base", "vector"])
def test_replay_stores_each_frame_of_pong_once(kind):
    envs = manager(PONG, kind, 2, training=True, kwargs={"max_num_frames_per_episode": 400})
    first, steps = trajectory(envs, 250)
    rows = Batch.stack(
        [Batch(step._asdict()).select("reward", "terminated", "truncated", "next_obs") for step in steps]
    )
    rows.obs = np.stack([first, *(step.obs for step in steps[:-1])])
    rows.action, rows.stream = np.zeros((250, 2), int), np.tile([0, 1], (250, 1))
    buffer = ReplayBuffer(500)
    buffer.push(rows)
    held = buffer.take(np.arange(500))
    assert held.obs.dtype == np.uint8
    assert np.array_equal(held.obs, rows.flatten().obs) and np.array_equal(held.next_obs, rows.flatten().next_obs)
    assert allocated_bytes(buffer) < 1.1 * 500 * 84 * 84


@pytest.mark.parametrize("preset", ["pong_ppo", "pong_ppo_cpu", "pong_dqn", "breakout_ppo"])
def test_presets_compile_without_a_warning(preset, caplog):
    with caplog.at_level(logging.WARNING):
        cfg = compile_config(load_config(preset))
    assert cfg.policy.model.obs_shape == [4, 84, 84]
    assert not caplog.records


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("pong_ppo_cpu", {"policy.collect.n_sample": 32, "policy.learn.epoch_per_collect": 2}),
        ("pong_dqn", {"policy.random_collect_size": 32, "policy.learn.update_per_collect": 2}),
    ],
)
def test_a_preset_takes_updates_and_its_weights_play(preset, overrides):
    small = {"env.collector_env_num": 2, "env.evaluator_env_num": 1, "policy.eval.evaluator.eval_freq": 0}
    run = rlpipe.train(preset, steps=96, overrides={**small, **overrides})
    assert run.summary["train_iter"] >= 4
    with closing(make_env({"env_id": PONG})) as env:
        assert env.action_space.contains(rlpipe.load_policy(run.path).act(env.reset(seed=0)[0]))


def test_di_engines_manager_type_is_honoured():
    create = {"env": {"type": "atari"}, "env_manager": {"type": "subprocess"}, "policy": {"type": "ppo"}}
    assert compile_config({"env": {"frame_stack": 4}}, create).env.manager.type == "subprocess"


@pytest.mark.parametrize("module", ["ale_py", "cv2"])
def test_a_missing_extra_gives_its_install_command(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=r"pip install '\.\[atari\]'"):
        make_env({"env_id": PONG})


@pytest.mark.parametrize(
    ("make", "cfg", "message"),
    [
        (AtariEnv, {}, "needs a game"),
        (AtariEnv, {"env_id": "CartPole-v1"}, "not an Atari game"),
        (make_env, {"env_id": "ALE/Pung-v5"}, "Did you mean: `Pong`"),
        (make_env, {"env_id": PONG, "kwargs": {"frameskip": 2}}, "decides env.kwargs.frameskip"),
        (make_env, {"env_id": PONG, "kwargs": {"colour": 2}}, "does not take env.kwargs"),
    ],
)
def test_bad_settings_are_explained(make, cfg, message):
    with pytest.raises(UsageError, match=message):
        make(cfg)


@pytest.mark.parametrize("kind", ["base", "vector"])
def test_max_episode_steps_cuts_each_game(kind):
    _, steps = trajectory(manager(PONG, kind, kwargs={"max_episode_steps": 100}), 200)
    assert [t for t, step in enumerate(steps, 1) if step.truncated[0]] == [100, 200]
    assert [step.episodes[0].length for step in steps if step.episodes] == [100, 100]


def test_an_id_under_ale_pys_env_module_is_its_raw_game():
    assert make_env({"env_id": "ale_py.env:Pong-v4"}).observation_space.shape == (210, 160, 3)


def test_a_plain_id_is_atari_in_a_process_that_has_not_imported_ale_py():
    code = "from rlpipe.envs.factory import make_env; print(make_env({'env_id': 'Pong-v4'}).observation_space.shape)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "(4, 84, 84)\n"
    assert_same_trajectory(trajectory(manager("Pong-v4"), 5), trajectory(manager(PONG), 5))
