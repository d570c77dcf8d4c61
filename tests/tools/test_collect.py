"""Recording datasets, which Minari itself must be able to read."""

import os
import signal
from pathlib import Path

import minari
import numpy as np
import pytest
from gymnasium import spaces

import rlpipe
from rlpipe import RunError, UsageError
from rlpipe.cli import main
from tests.data.test_datasets import Dashcam
from tests.kit import settings
from tests.recorded import loaded, rows_of
from tests.toys import Counter

NAME = "me/data-v0"


def episodes_of(name=NAME):
    return list(minari.load_dataset(name).iterate_episodes())


def test_minari_reads_the_episodes_and_its_env_repeats_them(capsys):
    assert main(["collect", "--env", "Pendulum-v1", "--episodes", "2", "--dataset", NAME]) == 0
    assert Path(capsys.readouterr().out.strip(), "data").is_dir()
    assert list(minari.list_local_datasets()) == [NAME]
    dataset = minari.load_dataset(NAME)
    env, seeds = dataset.recover_environment(), [each["seed"] for each in dataset.storage.get_episode_metadata([0, 1])]
    assert (dataset.total_episodes, dataset.total_steps, len(set(seeds))) == (2, 400, 2)
    for episode, seed in zip(dataset.iterate_episodes(), seeds, strict=True):
        replayed = [env.reset(seed=int(seed))[0], *(env.step(action)[0] for action in episode.actions)]
        np.testing.assert_array_equal(replayed, episode.observations)
        assert (episode.truncations.nonzero()[0].tolist(), episode.terminations.any()) == ([199], False)


@pytest.mark.parametrize(("epsilon", "low", "high"), [(0, 0, 0), (0.5, 0.18, 0.32)])
def test_epsilon_is_the_share_of_random_actions(epsilon, low, high):
    run = rlpipe.train(settings("ppo"), steps=8)
    rlpipe.collect(run, dataset=NAME, episodes=100, epsilon=epsilon)
    policy = rlpipe.load_policy(run)
    pairs = [pair for each in episodes_of() for pair in zip(each.observations, each.actions, strict=False)]
    assert low <= np.mean([policy.act(obs) != action for obs, action in pairs]) <= high


def test_dicts_and_images_come_back_unchanged_with_their_env():
    rlpipe.collect(env=Dashcam, dataset=NAME, episodes=2, overrides={"env.kwargs.length": 2})
    loader = loaded(NAME, env=None)
    env = loader.uses.cfg.env
    assert (env.env_id, env.kwargs) == (
        "tests.data.test_datasets:Dashcam",
        {"length": 2},
    )
    assert rows_of(loader).next_obs.image[:, 2, 7, 7].tolist() == [1, 2, 1, 2]


def test_action_masks_are_recorded():
    rlpipe.collect(env="Taxi-v4", dataset=NAME, episodes=1)
    rows = rows_of(loaded(NAME, env=None, algo="cql"))
    assert not rows.action_mask.all() and rows.action_mask[np.arange(len(rows)), rows.action].all()


def test_datasets_that_minari_has_combined_are_read():
    for number, name in enumerate(["me/a-v0", "me/b-v0"], 1):
        rlpipe.collect(env="Pendulum-v1", dataset=name, episodes=number)
    minari.combine_datasets([minari.load_dataset("me/a-v0"), minari.load_dataset("me/b-v0")], NAME)
    loader = loaded(NAME, env=None)
    assert (len(loader.buffer), loader.uses.cfg.env.env_id) == (600, "Pendulum-v1")


def test_a_dataset_is_never_overwritten():
    rlpipe.collect(env=Counter, dataset=NAME, episodes=2)
    with pytest.raises(UsageError, match="already exists"):
        rlpipe.collect(env=Counter, dataset=NAME, episodes=5)
    assert len(episodes_of()) == 2


class Breaks(Counter):
    def observe(self):
        return np.array([np.nan if self.count == 2 else 0], np.float32)


def test_a_failure_leaves_no_half_dataset():
    with pytest.raises(RunError, match="NaN"):
        rlpipe.collect(env=Breaks, dataset=NAME)
    assert list(Path(os.environ["MINARI_DATASETS_PATH"]).iterdir()) == []


class Interrupted(Counter):
    def observe(self):
        if self.count == 1:
            signal.raise_signal(signal.SIGTERM)
        return super().observe()


def test_sigterm_leaves_no_half_dataset():
    with pytest.raises(SystemExit, match="143"):
        rlpipe.collect(env=Interrupted, dataset=NAME)
    assert list(Path(os.environ["MINARI_DATASETS_PATH"]).iterdir()) == []


class Slashed(Counter):
    observation_space = spaces.Dict({"arm/angle": Counter.observation_space})

    def observe(self):
        return {"arm/angle": super().observe()}


def test_a_key_that_minari_could_not_read_back_is_refused():
    with pytest.raises(UsageError, match="arm/angle"):
        rlpipe.collect(env=Slashed, dataset=NAME)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"--dataset {NAME}", "Give a RUN"),
        (f"--dataset {NAME} --env CartPole-v1 --epsilon 2", "probability"),
        ("--dataset ../out-v0 --env CartPole-v1", "Minari id"),
        ("--dataset data.npz --env CartPole-v1", "Minari id"),
    ],
)
def test_bad_usage_is_refused(words, message, capsys):
    assert main(["collect", *words.split()]) == 2
    assert message in capsys.readouterr().err
