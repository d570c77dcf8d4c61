"""`init_from` with a clone's weights, and with an env that has gained observations."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlpipe
from rlpipe import UsageError
from rlpipe.data import Batch
from rlpipe.framework import current_task
from rlpipe.policy import clone_kl
from tests.framework.resuming import crashed, outcome
from tests.kit import settings
from tests.recorded import random_play
from tests.spaces import Generated

UNEVALUATED = {"policy.eval.evaluator.eval_freq": 0}


def cloned(env_id, **overrides):
    overrides = {"env.env_id": env_id, "policy.learn.learning_rate": 0.05, **UNEVALUATED, **overrides}
    return rlpipe.train(settings("bc", overrides), dataset=random_play(env_id), updates=8)


def tuning(algo, env_id, source, **overrides):
    return settings(algo, {"env.env_id": env_id, "policy.init_from": source, **UNEVALUATED, **overrides})


def actions(policy, observations):
    return np.array(policy.act_batch(list(observations)))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("algo", "env_id"), [("ppo", "Pendulum-v1"), ("sac", "Pendulum-v1"), ("sac", "Acrobot-v1"), ("dqn", "Acrobot-v1")]
)
def test_the_actor_is_the_clone_until_the_critic_has_learned(algo, env_id):
    source, observations = cloned(env_id), random_play(env_id)["observations"]
    expected, seen = actions(rlpipe.load_policy(source), observations), []

    def look(ctx):
        setup = current_task().setup
        (policy,) = setup.policies
        seen.append((actions(rlpipe.TrainedPolicy(policy, setup.description), observations), policy.weights()))

    rlpipe.train(tuning(algo, env_id, source, **{"policy.learn.critic_warmup": 16}), steps=32, middleware=[look])
    (_, first), _, (warmed_up, second), (_, third) = seen
    assert warmed_up == pytest.approx(expected, abs=3e-3) and np.ptp(expected) > 0

    def moved(before, after):
        names = (name for name in before if name.endswith("weight") and not before[name].equal(after[name]))
        return {"critic" in name or "value" in name for name in names}

    assert (moved(first, second), moved(second, third)) == ({True}, {True, False})


def test_a_clones_defaults_stay_with_the_run_when_the_clone_is_gone():
    source = cloned("Pendulum-v1")
    cfg = tuning("sac", "Pendulum-v1", source, **{"max_env_step": 48, "snapshot.every_seconds": 0})
    cfg.policy.learn.critic_warmup = 24
    rlpipe.train(cfg, out="whole")
    broken = crashed(cfg, 16)
    source.path.rename("elsewhere")
    rlpipe.resume(broken)
    assert outcome("broken") == outcome("whole")
    assert rlpipe.load_policy("broken").policy.settings.learn.clone_weight > 0


def test_the_penalty_for_leaving_a_clone_is_its_kl_among_the_legal_actions():
    clone, scores = torch.tensor([[0.0, 0, 9]]), torch.tensor([[2 * np.log(3), 0, -9]]).float()
    kl = clone_kl(clone, scores, Batch(action_mask=torch.tensor([[True, True, False]])), temperature=2)
    assert kl.item() == pytest.approx(0.5 * np.log(0.5 / 0.75) + 0.5 * np.log(0.5 / 0.25), abs=1e-6)


@pytest.mark.parametrize(
    ("algo", "of_clone", "message"),
    [("td3", {}, "fine-tune it with ppo, sac or dqn"), ("sac", {"policy.model.rnn": "gru"}, "a recurrent clone")],
)
def test_an_algorithm_that_cannot_keep_a_clone_is_refused(algo, of_clone, message):
    with pytest.raises(UsageError, match=message):
        rlpipe.train(tuning(algo, "Pendulum-v1", cloned("Pendulum-v1", **of_clone)), steps=8)


def observing(space):
    env = Generated()
    env.observation_space, env.action_space = space, spaces.Box(-1, 1, (1,))
    return gymnasium.Wrapper(env)


def box(*highs):
    return spaces.Box(0, np.float32(highs))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("algo", "old", "new", "narrowed", "overrides"),
    [
        ("ppo", box(1, 2), box(1, 2, 9), lambda obs: obs[:2], {}),
        ("sac", box(1, 2), box(1, 2, 9, 9), lambda obs: obs[:2], {"env.frame_stack": 2, "policy.model.rnn": "gru"}),
        (
            "sac",
            spaces.Dict(a=box(1), c=box(3, 4)),
            spaces.Dict(a=box(1), b=box(9), c=box(3, 4)),
            lambda obs: {"a": obs["a"], "c": obs["c"]},
            {},
        ),
    ],
)
def test_a_new_observation_counts_for_nothing_at_first_and_is_then_learned(algo, old, new, narrowed, overrides):
    overrides = {**UNEVALUATED, **overrides, **({"policy.random_collect_size": 0} if algo == "sac" else {})}
    source, found = rlpipe.train(settings(algo, overrides), env=partial(observing, old), steps=16), []
    new.seed(0)
    obs = new.sample()

    def look(ctx):
        setup = current_task().setup
        found.append(rlpipe.TrainedPolicy(setup.policies[0], setup.description).inspect(obs))

    tuned = rlpipe.train(
        settings(algo, overrides), env=partial(observing, new), init_from=source, steps=24, middleware=[look]
    )
    for name, value in rlpipe.load_policy(source).inspect(narrowed(obs)).items():
        assert found[0][name] == pytest.approx(value, abs=1e-5)
    other = {**obs, "b": obs["b"] / 2} if isinstance(obs, dict) else np.float32([*obs[:-1], obs[-1] / 2])
    assert rlpipe.load_policy(tuned).inspect(other)["mean"] != rlpipe.load_policy(tuned).inspect(obs)["mean"]


def test_a_new_entry_among_the_old_ones_is_refused():
    source = rlpipe.train(settings("ppo", UNEVALUATED), env=partial(observing, box(1, 2)), steps=8)
    with pytest.raises(UsageError, match="put the new entries at the end"):
        rlpipe.train(settings("ppo"), env=partial(observing, box(1, 9, 2)), init_from=source, steps=8)
