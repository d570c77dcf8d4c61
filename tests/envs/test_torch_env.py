"""A TorchEnv as a Gymnasium env, its checks, and its manager."""

import math
import random

import gymnasium
import numpy as np
import pytest
import torch

import rlpipe
from rlpipe import UsageError
from rlpipe.envs import Episode, make_manager
from rlpipe.envs.infos import Tally
from rlpipe.envs.torch_env.manager import TorchEnvManager
from tests.torch_envs import Clock, uniform


def manager(env=Clock, count=2, **settings):
    return make_manager({"env_id": env, **settings}, count)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_each_step_of_a_bundled_env_equals_gymnasiums(name):
    ours, theirs = gymnasium.make(f"rlpipe/{name}"), gymnasium.make(name)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert (ours.spec.max_episode_steps, ours.spec.reward_threshold) == (
        theirs.spec.max_episode_steps,
        theirs.spec.reward_threshold,
    )
    theirs.action_space.seed(0)
    ends, is_over = 0, True
    for step in range(450):
        if is_over:
            ours.reset(seed=step), theirs.reset(seed=step)
        state = ours.unwrapped._episode.state
        theirs.unwrapped.state = torch.cat([each.flatten() for each in state.values()]).double().numpy()
        action = theirs.action_space.sample()
        (obs, reward, *flags, _), (their_obs, their_reward, *their_flags, _) = ours.step(action), theirs.step(action)
        np.testing.assert_allclose([*obs, reward], [*their_obs, their_reward], rtol=1e-5, atol=1e-5)
        assert flags == their_flags
        is_over = any(flags)
        ends += is_over
    assert ends >= 2


@pytest.mark.parametrize(("name", "bounds"), [("CartPole-v1", [0.05] * 4), ("Pendulum-v1", [math.pi, 1])])
def test_a_bundled_env_starts_uniformly_within_gymnasiums_bounds(name, bounds):
    state = gymnasium.make(f"rlpipe/{name}").unwrapped.initial(5000, torch.Generator().manual_seed(0))
    shares = torch.column_stack(list(state.values())) / torch.tensor(bounds)
    assert shares.abs().max() <= 1
    np.testing.assert_allclose(
        shares.quantile(torch.tensor([0, 0.25, 1]), 0).T, [[-1, -0.5, 1]] * len(bounds), atol=0.05
    )


def test_a_bundled_env_is_drawn_as_gymnasiums():
    ours, theirs = (gymnasium.make(name, render_mode="rgb_array") for name in ("rlpipe/CartPole-v1", "CartPole-v1"))
    theirs.reset()
    theirs.unwrapped.state = ours.reset(seed=0)[0].astype(float)
    assert np.array_equal(ours.render(), theirs.render())


def test_the_manager_keeps_the_final_observation_and_counts_episodes():
    envs = manager(info_keys={"time": "sum"})
    assert isinstance(envs, TorchEnvManager) and envs.reset([0, 1]).tolist() == [[0], [0]]
    steps = [envs.step(np.float32([[-1], [0.5]])) for _ in range(3)]
    assert [step.reward.tolist() for step in steps] == [[10, 25]] * 3
    assert (steps[2].next_obs.tolist(), steps[2].obs.tolist()) == ([[3], [3]], [[0], [0]])
    assert steps[2].episodes == {i: Episode(score, 3, {"time": 6, "is_success": 1}) for i, score in enumerate([30, 75])}


@pytest.mark.parametrize("kind", ["auto", "base"])
@pytest.mark.parametrize("limit", [7, 250])
def test_a_time_limit_in_the_kwargs_replaces_the_envs_own(kind, limit):
    envs = manager("rlpipe/Pendulum-v1", 1, kwargs={"max_episode_steps": limit}, manager={"type": kind})
    envs.reset([0])
    assert [envs.step(np.zeros((1, 1))).truncated[0] for _ in range(limit)] == [False] * (limit - 1) + [True]


def test_a_function_that_makes_one_gets_the_same_manager_as_its_class():
    def make():
        return Clock(5)

    results = [rlpipe.evaluate(lambda obs: [20], env=env, episodes=2) for env in (make, make, Clock)]
    assert [each.mean_return for each in results] == [100, 100, 60]
    assert isinstance(manager(make), TorchEnvManager)


def test_wrappers_apply_to_single_copies():
    envs = manager(wrappers=[{"ClipReward": {"max_reward": 12}}])
    envs.reset([0, 1])
    assert envs.step(np.float32([[-1], [1]])).reward.tolist() == [10, 12]


def test_setting_a_tensor_changes_it_in_place_and_for_this_manager_alone():
    envs, others = manager(), manager()
    envs.set_attr("pay", 2)
    first, read = envs._env.pay, envs.get_attr("pay")[0]
    envs.set_attr("pay", 3)
    assert envs._env.pay is first and (first, read, others.get_attr("pay")[0]) == (3, 2, 1)
    with pytest.raises(UsageError, match="leave indices out"):
        envs.set_attr("pay", 4, indices=0)


def test_setting_a_tensor_spares_one_that_is_shared_and_goes_through_a_property():
    shared = torch.tensor(1.0)

    class Paid(Clock):
        def __init__(self):
            self.pay, self.fee = shared, torch.tensor(0.0)

        cents = property(lambda self: self.fee * 100, lambda self, cents: setattr(self, "fee", cents / 100))

    envs = manager(Paid)
    for value in (200, 300):
        envs.set_attr("pay", value)
        envs.set_attr("cents", value)
    assert (shared, envs.get_attr("pay")[0], envs.get_attr("fee")[0]) == (1, 300, 3)


def test_a_wrapper_that_a_function_adds_only_sometimes_is_not_dropped():
    def make(clips=False):
        return gymnasium.wrappers.ClipReward(Clock(), max_reward=1) if clips else Clock()

    manager(make).reset([0, 1])
    with pytest.raises(UsageError, match="now a wrapped or other env"):
        manager(make, kwargs={"clips": True}).reset([0, 1])


def test_a_step_of_its_own_is_refused_since_training_would_skip_it():
    with pytest.raises(UsageError, match="Shaped defines step, which training never calls"):
        type("Shaped", (Clock,), {"step": lambda self, action: None})


def test_an_info_key_that_it_lacks_is_refused():
    with pytest.raises(UsageError, match=r"names 'cost', but the transition_info of Clock has \['time'"):
        manager(info_keys={"cost": "sum"}).reset([0, 1])


def test_a_rollouts_info_is_reduced_as_it_is_step_by_step():
    rng, reductions = np.random.default_rng(0), {how: how for how in ("sum", "mean", "max", "min", "last")}
    whole, stepwise = Tally(reductions, 3), Tally(reductions, 3)
    for _ in range(20):
        values = np.where(rng.random((7, 3)) < 0.3, np.nan, rng.integers(9, size=(7, 3)))
        ends, blank, expected = rng.random((7, 3)) < 0.1, Episode(0, 0, {}), []
        for row, ended in zip(values, ends, strict=True):
            expected += stepwise.add(
                dict.fromkeys(reductions, row), dict.fromkeys(np.flatnonzero(ended), blank)
            ).values()
        assert whole.add_steps(dict.fromkeys(reductions, values), *ends.nonzero(), [blank] * ends.sum()) == expected


def adds_in_place(self, state, action, generator):
    state["time"] += 1
    return state


def counts_calls(self, state, action, generator):
    self.end += 1
    return state


CALLS = []


def counts_elsewhere(self, state, action, generator):
    CALLS.append(1)
    return {"time": state["time"] + len(CALLS)}


FAULTS = {
    "changes its arguments": ("transition", adds_in_place),
    "changes self.end": ("transition", counts_calls),
    "gives another result for the same": ("transition", counts_elsewhere),
    "draws from a global generator; pass": ("initial", lambda self, count, generator: {"time": torch.rand(count)}),
    "draws from a global generator; draw": ("observation", lambda self, s: s["time"][:, None] + 0 * random.random()),
    "draws from a global": ("reward", lambda self, s, a, n: s["time"] + (np.random.rand() < 1e-9)),
    "return a dict of tensors": ("initial", lambda self, count, generator: uniform(generator, count)),
    r"state\['time'\] of shape \[1\]": ("initial", lambda self, count, generator: {"time": uniform(generator, 1)}),
    r"the keys \['t'\], but initial \['time'\]": ("transition", lambda self, s, a, generator: {"t": s["time"]}),
    r"of shape \[11, 11\] for 11 states; make it \[count\]": (
        "transition",
        lambda self, s, a, g: {"time": s["time"] + a},
    ),
    "of torch.float64; make it torch.float32": ("transition", lambda self, s, a, g: {"time": s["time"].double()}),
    r"an observation of shape \[11\].*\[count, 1\]": ("observation", lambda self, s: s["time"]),
    "an observation that is a ndarray": ("observation", lambda self, s: s["time"][:, None].numpy()),
    r"a reward of shape \[11, 1\]": ("reward", lambda self, s, a, n: a),
    "for a state alone than in a batch": ("reward", lambda self, s, a, n: a[:, 0] - a.sum()),
    "depends on the other states": ("transition", lambda self, s, a, g: {"time": uniform(g, len(a)) + a.norm()}),
    "of torch.float32; make it torch.bool": ("terminal", lambda self, s: s["time"]),
    "raised RuntimeError.*It works on a batch": ("terminal", lambda self, s: bool(s["time"] > 3)),
    "an info.* that is a int": ("transition_info", lambda self, s, a, n: {"cost": 1}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_function_is_refused_by_name_before_a_folder_is_made(message, tmp_path):
    name, function = FAULTS[message]
    with pytest.raises(UsageError, match=rf"Faulty\.{name} .*{message}"):
        rlpipe.train({"policy": {"type": "ppo"}}, env=type("Faulty", (Clock,), {name: function}), steps=8, out="run")
    assert not (tmp_path / "run").exists()
