"""DAgger, GAIL, and reward models that a config names."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlpipe
from rlpipe import UsageError
from rlpipe.config import compile_config
from rlpipe.data import Batch
from rlpipe.envs import EnvDescription
from rlpipe.policy import GAILPolicy, to_tensors
from rlpipe.recipes import pipeline
from rlpipe.reward_model import GailRewardModel
from tests.experts import Throttle, balance
from tests.kit import build, run, same_weights, settings
from tests.recorded import random_play, two_episodes
from tests.shop import Masked
from tests.toys import Counter

UNEVALUATED = {"policy.eval.evaluator.eval_freq": 0}


def labelled(expert, env, steps=1, **overrides):
    """The rollouts as they are pushed to replay, and the actions that were executed."""
    overrides = {"env.env_id": env, "policy.expert": expert, **UNEVALUATED, **overrides}
    cfg, policy = build("dagger", overrides)
    executed = []
    contexts = run(
        *pipeline(cfg, policy, middleware=[lambda ctx: executed.append(ctx.trajectories.action)]), steps=steps
    )
    return Batch.concatenate([ctx.trajectories for ctx in contexts]), np.concatenate(executed)


def test_the_label_is_the_experts_action_in_the_networks_units_and_not_the_executed_one():
    steps, executed = labelled(lambda obs: [5 if obs[0] % 2 else 2.5], Throttle)
    assert steps.action[:, 0, 0].tolist() == [0, 1, 0, 1]
    assert not np.isin(executed, [0, 1]).any()


class Nested(Counter):
    observation_space = spaces.Dict(cell=spaces.Discrete(9, start=1), more=spaces.Tuple([spaces.Box(0, 9, (2, 2))]))

    def observe(self):
        return {"cell": self.count + 1, "more": (np.full((2, 2), self.count, np.float32),)}


def test_a_function_gets_the_envs_own_newest_observation():
    seen = []
    labelled(lambda obs: seen.append((obs["cell"], obs["more"][0].tolist())) or 0, Nested, **{"env.frame_stack": 2})
    assert seen[-8::2] == [(count + 1, [[count] * 2] * 2) for count in (0, 1, 2, 0)]


@pytest.mark.parametrize("rnn", [None, "gru"])
def test_a_run_is_an_expert_whose_memory_follows_the_learners_episodes(rnn):
    overrides = {"env.env_id": "Pendulum-v1", "env.kwargs.max_episode_steps": 5, **UNEVALUATED}
    expert = rlpipe.train(
        settings("td3", {**overrides, "policy.model.rnn": rnn, "policy.model.rnn_inputs": None}), steps=8
    )
    steps, _ = labelled(expert, "Pendulum-v1", steps=2, **{"env.kwargs.max_episode_steps": 5})
    policy = rlpipe.load_policy(expert)
    for step in range(8):
        assert policy.act(steps.obs[step, 1]) == pytest.approx(2 * steps.action[step, 1], abs=1e-6)
        if steps.truncated[step, 1]:
            policy.reset()


def test_dagger_learns_to_balance():
    config = {"env": {"env_id": "CartPole-v1"}, "policy": {"type": "dagger", "expert": balance}}
    assert rlpipe.evaluate(rlpipe.train(config, steps=1000, overrides=UNEVALUATED), episodes=3).mean_return > 300


@pytest.mark.parametrize(
    ("expert", "env", "message"),
    [
        (None, Throttle, "needs an expert"),
        (lambda obs: 1 / 0, Throttle, "raised ZeroDivisionError"),
        (lambda obs: [6], Throttle, r"returned \[6\]; have it return an action in Box"),
        (lambda obs: 2, Counter, "have it return an action in Discrete"),
        (lambda obs: 0, Masked, "returned 0, which the action mask forbids"),
        ("nowhere", Counter, "nowhere"),
    ],
)
def test_a_faulty_expert_is_refused_before_a_folder_is_made(expert, env, message):
    with pytest.raises(UsageError, match=message):
        rlpipe.train(settings("dagger", {"policy.expert": expert}), env=env, steps=8, out="run")
    assert not Path("run").exists()


def test_someone_elses_clone_loads_without_its_expert_but_does_not_resume(monkeypatch):
    overrides = {"policy.expert": "tests.experts:balance", "env.env_id": "CartPole-v1"}
    result = rlpipe.train(settings("dagger", overrides), steps=8)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path("other").absolute()))
    assert rlpipe.load_policy(result).act([0, 0, 0, 0]) in (0, 1)
    with pytest.raises(UsageError, match=r"policy\.expert .* add --trust"):
        rlpipe.resume(result, steps=16)


def discriminating(actions, env, **data):
    np.savez("data.npz", **two_episodes(actions=actions, **data))
    cfg = compile_config(settings("gail", {"env.env_id": env, "policy.dataset": "data.npz"}))
    torch.manual_seed(0)
    model = GailRewardModel(cfg, GAILPolicy(cfg.policy), update_per_collect=50)
    model.start(EnvDescription(None, env.observation_space, env.action_space))
    return model


def steps_of(obs, action, terminated):
    return to_tensors(
        Batch(obs=np.float32(obs)[:, None], action=np.array(action), terminated=np.array(terminated)),
        torch.device("cpu"),
    )


def test_the_discriminator_sees_the_executed_action_in_the_experts_units():
    model = discriminating(np.full((5, 1), 5, np.float32), Throttle)
    beyond = steps_of([0, 1, 2, 0, 1], [[3.0]] * 5, [False] * 4 + [True])  # the env executes 5
    *_, last = model.learn(beyond, np.random.default_rng(0))
    assert last["discriminator_loss"] == pytest.approx(np.log(2), abs=0.02)
    assert model.bonus(beyond).equal(model.bonus(Batch(beyond, action=torch.ones(5, 1))))


def test_ending_as_the_expert_does_is_worth_more_than_staying_alive_and_another_end_is_worth_less():
    model = discriminating(np.zeros(5, int), Counter)  # it terminates at 1
    agent = steps_of([0, 1, 2, 2, 0], [0] * 5, [False] * 4 + [True])
    for _ in range(3):
        list(model.learn(agent, np.random.default_rng(0)))
    like_the_expert, going_on, too_early = model.bonus(steps_of([1, 1, 0], [0] * 3, [True, False, True]))
    for_ever = going_on / (1 - 0.95)
    assert like_the_expert > for_ever + 20 and too_early < for_ever - 20


def gail(out, reward=1.0, **overrides):
    def env():
        return gymnasium.wrappers.TransformReward(
            gymnasium.make("CartPole-v1", max_episode_steps=9), lambda value: reward * value
        )

    return rlpipe.train(settings("gail", UNEVALUATED | overrides), env=env, dataset="data.npz", steps=32, out=out)


def test_gail_reports_the_envs_rewards_and_learns_nothing_from_them_or_the_datasets():
    np.savez("data.npz", **(data := random_play("CartPole-v1")))
    paid = gail("paid", **{"policy.collect.n_sample": 64})
    del data["rewards"]
    np.savez("data.npz", **data)
    fined = gail("fined", -7, **{"policy.collect.n_sample": 64, "policy.dataset_columns.rewards": None})
    assert same_weights(*(rlpipe.load_policy(each).policy.weights() for each in (paid, fined)))
    returns = [next(row["episode_return"] for row in each.metrics if "episode_return" in row) for each in (paid, fined)]
    assert returns[1] == -7 * returns[0] < 0


def test_gail_refuses_other_spaces_and_a_dataset_that_has_changed():
    np.savez("data.npz", **random_play("Acrobot-v1"))
    with pytest.raises(UsageError, match="observations"):
        gail("run")
    assert not Path("run").exists()
    np.savez("data.npz", **random_play("CartPole-v1"))
    result = rlpipe.train(settings("gail", {"env.env_id": "CartPole-v1"}), dataset="data.npz", steps=8)
    np.savez("data.npz", **random_play("CartPole-v1", limit=5))
    with pytest.raises(UsageError, match="has changed since the run began"):
        rlpipe.resume(result, steps=16)


@pytest.mark.parametrize(("kind", "reward"), [("Offset", 4), ("Replacement", 3)])
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_config_names_a_users_reward_model(algo, kind, reward):
    overrides = {"policy.reward_model": f"tests.experts:{kind}", "policy.reward_model_kwargs": {"offset": 3}}
    (ctx,) = run(*pipeline(*build(algo, overrides)))
    assert set(ctx.train_data.reward.ravel()) == {reward}


@pytest.mark.parametrize(
    ("algo", "overrides", "message"),
    [
        ("gail", {}, "needs an expert's episodes"),
        ("ppo", {"policy.reward_model": "gail"}, "is for the algorithm gail"),
        ("ppo", {"policy.reward_model": "airl"}, "choose gail, or name your own"),
        (
            "ppo",
            {"policy.reward_model": "tests.experts:Offset", "policy.reward_model_kwargs": {"x": 1}},
            "argument 'x'",
        ),
        (
            "ppo",
            {"policy.reward_model": "tests.experts:Offset", "policy.rnd_exploration.weight": 1},
            "one reward model",
        ),
        ("dqn", {"policy.reward_model": "tests.experts:Replacement", "policy.nstep": 2}, "set policy.nstep to 1"),
    ],
)
def test_a_reward_model_that_cannot_work_is_refused(algo, overrides, message):
    with pytest.raises(UsageError, match=message):
        rlpipe.train(settings(algo, overrides), steps=8)
