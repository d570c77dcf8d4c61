"""Reaching the envs' attributes and their info, on every manager."""

import threading
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rlpipe import RunError, UsageError
from rlpipe.envs import EnvOptions, EnvsRestarted, SerialEnvManager, SubprocessEnvManager, VectorEnvManager
from rlpipe.utils import arrays
from tests.envs.batched import Counters
from tests.shop import Masked, Shop

ONES = np.ones(3, int)


def wrapped(kind=Shop):
    return gymnasium.wrappers.TimeLimit(kind(), 99)


def vector(kind, mode, make, options=None):
    return VectorEnvManager(lambda count: kind([make] * count, autoreset_mode=mode), 3, options=options)


MANAGERS = {
    "serial": lambda make, options=None: SerialEnvManager([make] * 3, options=options),
    "subprocess": lambda make, options=None: SubprocessEnvManager([make] * 3, {"workers": 2}, options=options),
    **{mode: partial(vector, SyncVectorEnv, mode) for mode in ("SameStep", "NextStep", "Disabled")},
    "async": partial(vector, AsyncVectorEnv, "SameStep"),
}


@pytest.fixture(params=MANAGERS)
def manage(request, stack):
    def manager(make=wrapped, **options):
        return stack.enter_context(closing(MANAGERS[request.param](make, EnvOptions(**options))))

    return manager


@pytest.mark.slow_after_first
def test_attributes_are_read_set_and_called_through_wrappers(manage):
    envs = manage()
    envs.set_attr("price", 4.0)
    assert envs.call("promote", by=2) == [2, 2, 2]
    assert envs.reset([0, 1, 2])[:, :2].tolist() == [[4, 2]] * 3
    envs.set_attr("price", [1, 2, 3])
    assert envs.get_attr("price") == [[1, 2, 3]] * 3
    for reach in (envs.get_attr, envs.call, lambda name: envs.set_attr(name, 1)):
        with pytest.raises(UsageError, match=r"No env .* has an? (attribute|method) 'prise'"):
            reach("prise")
    assert envs.get_attr("level") == [2, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["serial", "subprocess", "SameStep"])
def test_indices_choose_envs(kind, stack):
    envs = stack.enter_context(closing(MANAGERS[kind](wrapped)))
    envs.set_attr("price", 7, indices=1)
    assert envs.call("promote", indices=[2]) == [1]
    assert (envs.get_attr("price"), envs.get_attr("level", indices=[2, 0])) == ([1, 7, 1], [1, 0])
    with pytest.raises(UsageError, match="numbered from 0 to 2"):
        envs.get_attr("price", indices=3)


@pytest.mark.parametrize(("how", "cost", "tip"), [("sum", 15, 7.5), ("mean", 3, 3.75), ("max", 5, 5), ("min", 1, 2.5)])
def test_info_is_reduced_over_each_episode(how, cost, tip):
    envs = SerialEnvManager([Shop], options=EnvOptions(info_keys={"cost": how, "tip": how, "never": how}))
    envs.reset([0])
    episodes = [each for _ in range(10) for each in envs.step(ONES[:1]).episodes.values()]
    expected = {"cost": cost, "tip": tip, "is_success": 1} | ({"never": 0} if how == "sum" else {})
    assert episodes == [(5, 5, expected)] * 2
    assert arrays.decode(b"".join(arrays.encode(episodes)))[0].info == expected


@pytest.mark.slow_after_first
def test_every_manager_gives_the_same_info(manage):
    envs = manage(info_keys={"cost": "sum", "tip": "last"})
    envs.reset([0, 1, 2])
    steps = [envs.step(ONES) for _ in range(10)]
    assert [step.info["cost"][2] for step in steps] == [1, 2, 3, 4, 5] * 2
    infos = [episode.info for step in steps for episode in step.episodes.values()]
    assert infos == [{"cost": 15, "tip": 2.5, "is_success": 1}] * 6


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("tensors", [False, True])
def test_a_native_vector_env_gives_info_and_attributes(mode, tensors):
    class Costly(Counters):
        def step(self, actions):
            obs, reward, *flags, info = super().step(actions)
            return obs, reward, *flags, {**info, "cost": 2 * reward, "is_success": self.given(self.terminates)[0]}

    envs = VectorEnvManager(
        partial(Costly, mode=mode, tensors=tensors), 2, options=EnvOptions(info_keys={"cost": "sum"})
    )
    envs.reset([0, 1], tensors=True)
    steps = [envs.step(torch.zeros(2).long()) for _ in range(7)]
    episodes = [each for step in steps for each in step.episodes.values()] + envs.fetch_episodes()
    assert {(x.score, x.info["cost"], x.info["is_success"]) for x in episodes} == {(3, 6, 1), (6, 12, 0)}
    assert {key: values.tolist() for key, values in steps[1].info.items()} == {"cost": [4, 4]}
    envs.set_attr("nan_at", 99)
    assert envs.get_attr("nan_at") == [99]


@pytest.mark.slow_after_first
def test_an_info_that_is_no_number_is_refused(manage):
    envs = manage(info_keys={"note": "sum"})
    envs.reset([0, 1, 2])
    with pytest.raises(UsageError, match=r"names 'note', but .*text.* one number"):
        envs.step(ONES)


@pytest.mark.slow_after_first
def test_a_mask_comes_from_the_envs_method(manage):
    envs = manage(partial(wrapped, Masked))
    masks = [envs.reset([0, 1, 2]).action_mask] + [envs.step(ONES).obs.action_mask for _ in range(6)]
    assert [mask[1].argmax() for mask in masks] == [0, 1, 0, 1, 0, 0, 1] and all(x.sum() == 3 for x in masks)


def test_a_restarted_worker_gets_every_change_once(stack):
    envs = SubprocessEnvManager([Shop, partial(Shop, crash_file="crash")], {"workers": 2, "max_restarts": 1})
    stack.callback(envs.close)
    envs.reopen(EnvOptions(info_keys={"cost": "sum"}))
    envs.reset([0, 1])
    envs.set_attr("price", 3.0)
    envs.call("promote")
    envs.call("spoil")
    envs.step(ONES[:2])
    Path("crash").touch()
    with pytest.raises(EnvsRestarted) as restart:
        envs.step(ONES[:2])
    assert restart.value.obs[1, :2].tolist() == [3, 1] and envs.get_attr("level") == [1, 1]
    assert [x.info["cost"] for _ in range(5) for x in envs.step(ONES[:2]).episodes.values()] == [15, 15]


def test_a_value_that_a_resume_would_lose_is_refused():
    @dataclass
    class Tariff:
        rate: int

    envs = SerialEnvManager([Shop])
    for value in (Tariff(3), threading.Lock()):
        with pytest.raises(UsageError, match="price cannot be saved or sent"):
            envs.set_attr("price", value)
    assert envs.get_attr("price") == [1]


def test_values_that_were_overwritten_before_the_present_episodes_are_forgotten():
    envs = SerialEnvManager([Shop])
    envs.reset([0])
    for step in range(52):
        envs.set_attr("price", step)
        envs.step(ONES[:1])
    assert [each.args[0] for each in envs.state_dict()["manager"]["requests"]] == [49, 50, 51]


def test_a_value_is_kept_for_a_call_that_may_have_used_it_and_a_failed_call_is_not():
    envs = SerialEnvManager([Shop])
    for change in (
        partial(envs.set_attr, "level", 1),
        partial(envs.call, "promote"),
        partial(envs.set_attr, "level", 7),
    ):
        change()
    with pytest.raises(RunError):
        envs.call("promote", "by text")
    with pytest.raises(UsageError, match="a method 'price'"):
        envs.call("price")
    assert [(each.kind, each.args) for each in envs.state_dict()["manager"]["requests"]] == [
        ("set", (1,)),
        ("call", ()),
        ("set", (7,)),
    ]


def test_a_mask_is_not_read_through_a_wrapper_that_changes_actions_nor_from_an_array(caplog):
    class Listed(Shop):
        action_masks = np.ones(2)

    def flipped():
        return gymnasium.wrappers.TransformAction(Masked(), lambda action: 1 - action, None)

    assert not any(SerialEnvManager([make]).description.masked for make in (Listed, flipped))
    assert "TransformAction changes the actions" in caplog.text
