import sys
from contextlib import closing

import numpy as np
import pytest

from rlpipe import UsageError
from rlpipe.envs.factory import make_env, make_manager


def test_keyword_arguments_and_wrappers_apply_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "my_wrappers.py").write_text(
        "from gymnasium import wrappers\nscaled = lambda env, by: wrappers.TransformReward(env, lambda r: by * r)"
    )
    wrappers = [{"ClipReward": {"max_reward": 0.5}}, {"my_wrappers:scaled": {"by": 6}}, "TimeAwareObservation"]
    cfg = {"env_id": "CartPole-v1", "kwargs": {"max_episode_steps": 1}, "wrappers": wrappers}
    with closing(make_manager(cfg, 1)) as envs:
        envs.reset([0])
        step = envs.step(np.zeros(1, int))
    assert (step.reward.tolist(), step.truncated.tolist(), step.next_obs.shape) == ([3], [True], (1, 5))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("ClipRewards", "names ClipRewards, but"),
        ("nowhere:Wrapper", "No module named 'nowhere'"),
        ({"ClipReward": {"most": 1}}, "ClipReward with .* 'most'"),
        ({"name": "ClipReward", "kwargs": {}}, "write a name, or"),
    ],
)
def test_a_bad_wrapper_is_explained(entry, message):
    with pytest.raises(UsageError, match=message):
        make_env({"env_id": "CartPole-v1", "wrappers": [entry]})
