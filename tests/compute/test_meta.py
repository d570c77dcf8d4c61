"""On the meta device, a CPU tensor or a look at a value raises. Those are what would stall a GPU or break a graph."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlpipe.compute.tensors import to_tensors
from rlpipe.data import Batch, ReplayBuffer
from rlpipe.policy import HasValues, MAPPOPolicy, estimate_advantages
from tests.compute.helpers import CASES, experience, make

META = torch.device("meta")


class OnlyMeta(TorchDispatchMode):
    """Also refuses what torch lets pass: a copy from the CPU, and a CPU tensor of no dimensions."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, torch.Tensor)]
        assert all(each.is_meta for each in tensors), f"{op} uses a tensor on the CPU"
        return result


def rollout(case):
    steps = experience(case, np.random.default_rng(0))
    return to_tensors(Batch(steps, eps=np.zeros((5, 4, 1), np.float32)), META)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_acting_estimating_and_learning_stay_on_the_device(case, precision):
    policy, steps = make(case, device="meta", precision=precision, reward_norm=True), rollout(case)
    rows = steps.flatten()
    with OnlyMeta():
        for actor in (policy.collect_mode, policy.eval_mode):
            assert actor(rows.select("obs", "state", "eps"))["action"].shape == rows.action.shape
        if isinstance(policy, HasValues):
            assert estimate_advantages(policy, steps, revalue=True).advantage.is_meta
        for _ in range(2):  # which reaches PPG's auxiliary phase and TD3's actor
            data = steps if policy.on_policy else Batch(policy=rows, value=rows) if policy.views else rows
            updates = policy.train_on(data, np.random.default_rng(0))
            policy.observe(steps)
    assert updates and all(metric.is_meta for metrics in updates for metric in metrics.values())


def test_a_team_that_shares_a_network_stays_on_the_device():
    shapes = {"obs_shape": [[3]], "state_shape": [3], "action_shape": [[2]], "action_space": ["discrete"]}
    policy = MAPPOPolicy({"device": "meta", "model": {**shapes, "group_sizes": [2]}, "learn": {"batch_size": 8}})
    steps = rollout("mappo")
    steps.obs = steps.next_obs = Batch(agent=steps.obs[..., :2] > 0, group0=steps.obs, state=steps.obs)
    with OnlyMeta():
        for actor in (policy.collect_mode, policy.eval_mode):
            assert actor(steps.flatten().select("obs"))["action"].shape == (20,)
        assert estimate_advantages(policy, steps, revalue=True).advantage.is_meta
        updates = policy.train_on(steps, np.random.default_rng(0))
    assert updates and all(metric.is_meta for metrics in updates for metric in metrics.values())


def test_the_check_itself_sees_a_stray_tensor_and_a_look_at_a_value():
    ones = torch.ones(2, device=META)
    with OnlyMeta():
        with pytest.raises(AssertionError, match="on the CPU"):
            ones * torch.tensor(2.0)
        with pytest.raises(RuntimeError):
            bool(ones.sum() > 0)


def test_replay_is_sampled_where_it_lives_with_no_look_at_a_value():
    buffer = ReplayBuffer(50)
    buffer.push(experience("dqn", np.random.default_rng(0)))
    buffer.storage._to_common_device(rollout("dqn"))
    batch = buffer.sample(8, nstep=3, gamma=0.9)
    assert all(batch[name].is_meta for name in ("obs", "next_obs", "action", "reward", "discount", "terminated"))
