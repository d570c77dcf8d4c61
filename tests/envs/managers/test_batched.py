"""Vector envs that give tensors, or that reset in a step of their own, through the collector and to the learner."""

import sys
from functools import partial

import ale_py
import gymnasium
import numpy as np
import pytest
import torch

import rlpipe
from rlpipe import RunError
from rlpipe.cli import main
from rlpipe.compute import repeats
from rlpipe.data import ReplayBuffer
from rlpipe.data.batch import leaves, to_arrays
from rlpipe.envs import VectorEnvManager
from rlpipe.framework import middleware as mw
from rlpipe.policy import PPOPolicy
from rlpipe.recipes import pipeline
from tests.envs.batched import Counters
from tests.kit import build, run, settings

MODES = ["SameStep", "NextStep", "Disabled", None]
COUNTERS = "tests.envs.batched:BatchedCounters-v0"


def collect(envs, steps=12, algo="ppo", **overrides):
    cfg, policy = build(algo, {"policy.collect.n_sample": steps * envs.num_envs, **overrides})
    return run(mw.StepCollector(cfg, policy.collect_mode, envs))[0]


def transitions(rollout, env):
    rows = to_arrays(rollout)[:, env]
    rows = rows[rows.valid] if "valid" in rows else rows
    return list(zip(rows.obs[:, 0], rows.next_obs[:, 0], rows.reward, rows.terminated, rows.truncated, strict=True))


def expected(env, count):
    limit = 2 + env % 3
    episode = [(t - 1, t, t, t == limit and env % 2 == 0, t == limit and env % 2 == 1) for t in range(1, limit + 1)]
    return (episode * count)[:count]


@pytest.mark.parametrize(("tensors", "storage"), [(True, "auto"), (True, "host"), (False, "auto")])
@pytest.mark.parametrize("mode", MODES)
def test_every_real_transition_is_collected_from_one_vector_env(mode, tensors, storage, caplog):
    made = []
    envs = VectorEnvManager(lambda n: made.append(n) or Counters(n, mode, tensors), 4)
    ctx = collect(envs, **{"policy.storage": storage})
    kind = torch.Tensor if tensors and storage == "auto" else np.ndarray
    assert all(type(leaf) is kind for _, leaf in leaves(ctx.trajectories))
    counts = [8, 9, 10, 8] if mode == "NextStep" else [12] * 4
    assert [transitions(ctx.trajectories, env) for env in range(4)] == list(map(expected, range(4), counts))
    ended = [(3, 2)] * (2 * (counts[0] // 2)) + [(6, 3)] * (counts[1] // 3) + [(10, 4)] * (counts[2] // 4)
    assert sorted((each.score, each.length) for each in ctx.finished_episodes) == ended
    assert (ctx.env_step, made, caplog.messages) == (sum(counts), [4], [])


@pytest.mark.parametrize("tensors", [True, False])
def test_the_final_observation_may_have_its_old_name_and_its_absence_is_warned_of(tensors, caplog):
    ctx = collect(VectorEnvManager(partial(Counters, tensors=tensors, final_key="final_observation"), 2))
    assert transitions(ctx.trajectories, 1) == expected(1, 12) and not caplog.messages
    ctx = collect(VectorEnvManager(partial(Counters, tensors=tensors, final_key=None), 2))
    assert transitions(ctx.trajectories, 1)[2] == (2, 2, 3, False, True)
    assert len(caplog.messages) == caplog.text.count("gives no info") == 1


def test_nan_in_a_tensor_is_an_error_with_the_env_and_the_step():
    with pytest.raises(RunError, match=r"Env 1 of .* step 5, returned NaN"):
        collect(VectorEnvManager(partial(Counters, nan_at=5), 3))


@pytest.mark.parametrize("tensors", [True, False])
@pytest.mark.parametrize("stacked", [False, True])
def test_replay_holds_no_invalid_row_and_links_the_others(tensors, stacked):
    rollout, buffer = (
        collect(VectorEnvManager(partial(Counters, mode="NextStep", tensors=tensors), 3)).trajectories,
        ReplayBuffer(20),
    )
    for name in ("obs", "next_obs") if stacked else ():
        rollout[name] = rollout[name][..., None, None] + (torch.arange(2.0) if tensors else np.arange(2))[:, None, None]
    for step in range(0, 12, 4):
        buffer.push(rollout[step : step + 4])
    assert buffer.storage.stop == 27
    rows = to_arrays(buffer.take(np.arange(7, 22), nstep=4, gamma=1))
    first, last = (rows[name].reshape(15, -1)[:, 0] for name in ("obs", "next_obs"))
    assert (rows.terminated | rows.truncated).all()
    assert (rows.reward == (last * (last + 1) - first * (first + 1)) / 2).all()


@pytest.mark.parametrize("skips", [True, False], ids=["an algorithm that skips them", "any other"])
@pytest.mark.parametrize("rnn", [None, "gru"])
def test_no_invalid_row_reaches_a_loss_or_an_advantage(skips, rnn):
    seen = []

    class Spy(PPOPolicy):
        skips_invalid_rows = skips

        def guarded_loss(self, batch):
            seen.extend(zip(batch.obs[:, 0].tolist(), batch.value_target.tolist(), strict=True))
            return super().guarded_loss(batch)

    learn = {"policy.learn": {"batch_size": 64, "epoch_per_collect": 1, "value_norm": False, "sequence_length": 2}}
    returns = {"policy.collect": {"n_sample": 12, "discount_factor": 1, "gae_lambda": 1}}
    cfg, _ = build("ppo", {**learn, **returns, "policy.tape": False, "policy.model.rnn": rnn})
    policy, envs = Spy(cfg.policy), VectorEnvManager(partial(Counters, mode="NextStep"), 1)
    run(
        mw.StepCollector(cfg, policy.collect_mode, envs),
        mw.gae_estimator(cfg, policy.collect_mode),
        mw.trainer(cfg, policy),
    )
    assert sorted((obs, round(target, 4)) for obs, target in seen) == [(0, 3)] * 4 + [(1, 2)] * 4


def test_invalid_rows_move_no_running_statistics():
    cfg, policy = build("ppo", {"policy.reward_norm": True, "policy.collect.n_sample": 12})
    envs = VectorEnvManager(partial(Counters, mode="NextStep"), 1)
    run(
        mw.StepCollector(cfg, policy.collect_mode, envs),
        mw.gae_estimator(cfg, policy.collect_mode),
        mw.trainer(cfg, policy),
    )
    assert policy.returns.count == policy.state_dict()["reward_scale"]["powers"][0] == 8


def test_a_rollout_with_no_valid_row_makes_no_update():
    changes = {
        "env.env_id": COUNTERS,
        "env.kwargs.mode": "NextStep",
        "env.collector_env_num": 1,
        "policy.collect.n_sample": 1,
    }
    cfg, policy = build("ppo", changes)
    assert [ctx.train_iter for ctx in run(*pipeline(cfg, policy), steps=4)] == [1, 2, 2, 3]


def test_a_subclass_with_its_own_learn_gets_no_invalid_row():
    class Own(PPOPolicy):
        def learn(self, data, rng):
            yield from super().learn(data, rng)

    assert PPOPolicy.skips_invalid_rows and not Own.skips_invalid_rows


@pytest.mark.parametrize("storage", ["host", "auto"])
def test_an_env_that_does_not_say_when_it_resets_is_warned_of(storage, caplog):
    cfg, policy = build("ppo", {"policy.storage": storage})
    envs = VectorEnvManager(partial(Counters, mode=None, final_key=None), 2)
    run(mw.StepCollector(cfg, policy.collect_mode, envs), steps=2)
    assert caplog.text.count('metadata["autoreset_mode"]') == 1


def test_nan_in_a_terminal_observation_names_the_env():
    class Spoilt(Counters):
        def step(self, actions):
            *results, info = super().step(actions)
            return *results, {name: final * torch.nan for name, final in info.items()}

    cfg, policy = build("dqn", {"policy.collect.n_sample": 2})
    with pytest.raises(rlpipe.RunError, match=r"Env 0 .* by step 2"):
        run(mw.eps_greedy_handler(cfg), mw.StepCollector(cfg, policy.collect_mode, VectorEnvManager(Spoilt, 1)))


def test_whole_episodes_have_no_invalid_row():
    cfg, policy = build("ppo", {"policy.collect.n_episode": 5})
    envs = VectorEnvManager(partial(Counters, mode="NextStep"), 2)
    ctx = run(mw.EpisodeCollector(cfg, policy.collect_mode, envs))[0]
    assert ctx.trajectories.reward.ravel().tolist() == [1, 2, 1, 2, 3, 1, 2, 1, 2, 3, 1, 2]


def test_a_wrapped_atari_vector_env_steps_all_its_games_together(caplog):
    def make(count, mode):
        env = ale_py.AtariVectorEnv("breakout", count, autoreset_mode=mode, max_num_frames_per_episode=60)
        return gymnasium.vector.VectorWrapper(env)

    cfg, policy = build("ppo", {"env.env_id": "ALE/Breakout-v5", "policy.collect.n_sample": 80})
    ctx = run(mw.StepCollector(cfg, policy.collect_mode, VectorEnvManager(partial(make, mode="NextStep"), 2)))[0]
    rows = ctx.trajectories
    assert len(ctx.finished_episodes) >= 4 and not caplog.messages
    assert (rows.valid[1:] == ~((rows.terminated | rows.truncated) & rows.valid)[:-1]).all()
    assert not rows.obs[1:][~rows.valid[:-1]][:, 0].any()  # a new game's stack starts with black frames


def test_envpool_trains_as_one_vector_env(caplog):
    envpool = pytest.importorskip("envpool")
    cfg, policy = build("ppo", {"env.env_id": "CartPole-v1", "policy.collect.n_sample": 400})
    envs = VectorEnvManager(lambda n: envpool.make("CartPole-v1", env_type="gymnasium", num_envs=n), 4)
    ctx = run(
        mw.StepCollector(cfg, policy.collect_mode, envs),
        mw.gae_estimator(cfg, policy.collect_mode),
        mw.trainer(cfg, policy),
    )[0]
    rows = ctx.trajectories[ctx.trajectories.valid]
    np.testing.assert_allclose(rows.next_obs[:, 0], rows.obs[:, 0] + 0.02 * rows.obs[:, 1], atol=1e-6)
    assert ctx.train_iter and len(rows) == ctx.env_step < 400 and not caplog.messages


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_no_python_runs_for_each_env(algo, mode, monkeypatch):
    monkeypatch.setattr(repeats, "_CHUNK", 2**15)  # that loop is over blocks of memory

    def python_calls(count):
        sizes = {
            "env.collector_env_num": count,
            "policy.collect.n_sample": 6 * count,
            "policy.learn.batch_size": 8 * count,
        }
        quiet = {"policy.eval.evaluator.eval_freq": 0, "policy.tape": False, "policy.reward_norm": True}
        cfg, policy = build(algo, {"env.env_id": COUNTERS, "env.kwargs.mode": mode, **sizes, **quiet})
        lines = []

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        def toggle(ctx):
            sys.settrace(trace if ctx.total_step == 1 else None)

        run(*pipeline(cfg, policy), toggle, steps=3)
        return len(lines)

    assert python_calls(4096) < python_calls(16) + 2048


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_masks_in_tensors_are_obeyed(algo, mode):
    env = {"env.env_id": "tests.envs.batched:BatchedMasked-v0", "env.kwargs.mode": mode}
    assert rlpipe.train(settings(algo, env), steps=64).summary["train_iter"] >= 7  # the env checks each action


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_tensor_env_with_only_a_vector_entry_point_is_learned_resumed_and_evaluated(algo):
    overrides = {
        "env": {"env_id": "tests.envs.batched:BatchedTargets-v0", "collector_env_num": 256, "n_evaluator_episode": 50},
        "policy.model.encoder_hidden_size_list": [32],
        "policy.collect.n_sample": 256,
        "policy.learn": {
            "batch_size": 64,
            "learning_rate": 0.01,
            "update_per_collect" if algo == "sac" else "epoch_per_collect": 8,
        },
    }
    result = rlpipe.resume(rlpipe.train(settings(algo, overrides), steps=2560), steps=10_240)
    assert rlpipe.evaluate(result.path, episodes=50).mean_return > -1  # the middle of the range gets -2.5
    action = rlpipe.load_policy(result).act({"goal": np.float32([0.8]), "colour": 2})
    assert action == pytest.approx([8], abs=1.5)


@pytest.mark.slow
def test_collectors_send_a_tensor_envs_valid_rows():
    sets = ["--set", "env.kwargs.mode=NextStep", "--set", "policy.collect.n_sample=48", "--address", "127.0.0.1"]
    assert (
        main(
            ["train", "--algo", "ppo", "--env", COUNTERS, "--steps", "200", "--collectors", "1", "--out", "run", *sets]
        )
        == 0
    )
    assert rlpipe.run.Run.open("run").summary["train_iter"] >= 40
