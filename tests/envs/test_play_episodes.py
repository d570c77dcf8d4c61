"""Playing evaluation episodes from public names."""

from functools import partial

import gymnasium
import pytest

from rlpipe import UsageError
from rlpipe.envs import EnvOptions, SerialEnvManager, VectorEnvManager
from rlpipe.policy import play_episodes
from tests.envs.batched import Counters
from tests.kit import build, counters
from tests.shop import Fixed, Shop


def test_each_env_plays_its_share_however_short_the_others_episodes_are():
    episodes = play_episodes(build("ppo")[1].eval_mode, counters(1, 9), 5)
    assert sorted(each.length for each in episodes) == [1, 1, 1, 9, 9]


def test_the_seed_decides_the_episodes():
    actor = build("ppo", {"env.env_id": "Pendulum-v1"})[1].eval_mode
    envs = SerialEnvManager([partial(gymnasium.make, "Pendulum-v1", max_episode_steps=3)] * 2)
    assert (
        play_episodes(actor, envs, 2, seed=1) == play_episodes(actor, envs, 2, seed=1) != play_episodes(actor, envs, 2)
    )


def test_an_episode_that_is_cut_has_its_score_and_info_so_far(caplog):
    envs = SerialEnvManager([partial(Fixed, 2.0)], options=EnvOptions(info_keys={"cost": "sum"}))
    episodes = play_episodes(build("ppo", {"env.env_id": Shop})[1].eval_mode, envs, 2, max_steps=3)
    assert episodes == [(6, 3, {"cost": 1 + 2 + 3})] * 2
    assert [text.partition(";")[0] for text in caplog.messages] == ["2 of 2 evaluation episodes were cut after 3 steps"]


def test_a_reset_step_counts_in_no_episode():
    envs = VectorEnvManager(partial(Counters, mode="NextStep"), 3)  # env i pays 1, 2, ... for 2 + i steps
    episodes = play_episodes(build("ppo")[1].eval_mode, envs, 5, max_steps=3)
    assert sorted(each[:2] for each in episodes) == [(3, 2), (3, 2), (6, 3), (6, 3), (6, 3)]


def test_a_policy_in_place_of_its_actor_is_refused():
    with pytest.raises(UsageError, match=r"takes policy\.eval_mode"):
        play_episodes(build("ppo")[1], counters(1), 1)


def test_a_long_evaluation_says_how_far_it_is(caplog, monkeypatch):
    caplog.set_level("INFO")
    monkeypatch.setattr("rlpipe.policy.episodes._SILENT_SECONDS", 0)
    play_episodes(build("ppo")[1].eval_mode, counters(3), 2)
    assert "0 of 2 episodes have ended" in caplog.text and "env.max_evaluator_steps" in caplog.text
