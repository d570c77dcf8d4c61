"""Reading recorded experience: what it becomes, the ways in which people store it, and what is refused."""

import json
import logging
import os
import zipfile
from pathlib import Path

import gymnasium
import h5py
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from minari.data_collector import EpisodeBuffer

from rlpipe import UsageError
from rlpipe.data.batch import leaves
from rlpipe.data.datasets.naming import dataset_name, open_dataset
from rlpipe.envs.recorded.origin import describe_dataset
from rlpipe.envs.settings import EnvSettings
from tests.recorded import loaded, random_play, rows_of, two_episodes
from tests.toys import Counter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


def assert_same(a, b):
    assert [path for path, _ in leaves(a)] == [path for path, _ in leaves(b)]
    for (path, x), (_, y) in zip(leaves(a), leaves(b), strict=True):
        np.testing.assert_array_equal(x, y, path, strict=True)


def as_hdf5(columns, name="data.hdf5", **options):
    with h5py.File(name, "w") as file:
        for path, column in columns.items():
            file.create_dataset(path, data=column, **options)
    return name


def as_npz(columns, save=np.savez):
    save("data.npz", **columns)
    return "data.npz"


class Dial(Counter):
    action_space = spaces.Box(0, 5, (1,))


class Dashcam(Counter):
    observation_space = spaces.Dict(image=spaces.Box(0, 255, (8, 8, 3), np.uint8), speed=spaces.Box(-9, 9, (2,)))

    def observe(self):
        return {"image": np.full((8, 8, 3), self.count, np.uint8), "speed": np.full(2, self.count, np.float32)}


def test_episodes_are_never_joined_and_a_time_limit_bootstraps():
    loader = loaded(two_episodes())
    rows = rows_of(loader)
    assert np.hstack([rows.obs, rows.next_obs]).tolist() == [[0, 1], [1, 2], [2, 3], [0, 1], [1, 2]]
    assert rows.terminated.tolist() == [False, False, False, False, True]
    windows = rows_of(loader, nstep=3, gamma=0.5)
    assert (windows.reward + 8 * windows.discount * ~windows.terminated).tolist() == [2.75, 3.5, 5, 1.5, 1]


def test_actions_are_encoded_as_the_networks_are():
    rows = rows_of(loaded(two_episodes(actions=np.array([[5], [2.5], [0], [5], [5]])), Dial))
    assert rows.action.ravel().tolist() == [1, 0, -1, 1, 1]


CLEAN = random_play("CartPole-v1")
VARIANTS = {
    "npz": lambda: as_npz(CLEAN),
    "compressed": lambda: as_npz(CLEAN, np.savez_compressed),
    "fortran": lambda: as_npz({name: np.asfortranarray(column) for name, column in CLEAN.items()}),
    "big-endian": lambda: as_npz({name: x.astype(x.dtype.newbyteorder(">")) for name, x in CLEAN.items()}),
    "hdf5": lambda: Path(as_hdf5({**CLEAN, "infos/qpos": np.zeros((3, 2))}, "my data.H5", compression="gzip")),
    "float64": lambda: {name: column.astype(np.float64) for name, column in CLEAN.items()},
    "columns": lambda: {name: column.reshape(200, -1) for name, column in CLEAN.items()},
    "lists": lambda: {name: column.tolist() for name, column in CLEAN.items()},
    "tuples": lambda: {name: tuple(column) for name, column in CLEAN.items()},
    "gymnasium's names": lambda: {
        {"terminals": "terminated", "timeouts": "truncated"}.get(name, name): x for name, x in CLEAN.items()
    },
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("chunk_bytes", [2**20, 300])
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_reads_as_the_clean_arrays_do(name, chunk_bytes, monkeypatch):
    clean = rows_of(loaded(CLEAN, "CartPole-v1"), nstep=3, gamma=0.9)
    monkeypatch.setattr("rlpipe.data.datasets.d4rl.CHUNK_BYTES", chunk_bytes)
    assert_same(rows_of(loaded(VARIANTS[name](), "CartPole-v1"), nstep=3, gamma=0.9), clean)
    assert clean.truncated[-1] or clean.terminated[-1], "an unfinished last episode ends there"


@pytest.mark.parametrize("chunk_bytes", [2**20, 1])
def test_without_next_observations_only_a_step_whose_outcome_is_unknown_is_left_out(chunk_bytes, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "rlpipe")
    monkeypatch.setattr("rlpipe.data.datasets.d4rl.CHUNK_BYTES", chunk_bytes)
    rows = rows_of(loaded(two_episodes(next_observations=None)))
    assert rows.obs.ravel().tolist() == [0, 1, 0, 1]
    assert rows.next_obs.ravel()[:3].tolist() == [1, 2, 1]
    assert (rows.truncated.tolist(), rows.terminated.tolist()) == ([0, 1, 0, 0], [0, 0, 0, 1])
    assert "last steps of 1 episodes" in caplog.text


def test_dict_observations_and_images_are_encoded_as_a_collectors():
    def observations(counts):
        counts = np.array(counts)
        return {"image": np.ones((5, 8, 8, 3), np.uint8) * counts[:, None, None, None], "speed": np.c_[counts, counts]}

    nested = two_episodes(observations=observations([0, 1, 2, 0, 1]), next_observations=observations([1, 2, 3, 1, 2]))
    rows = rows_of(loaded(nested, Dashcam))
    assert (rows.obs.image.shape, rows.obs.image.dtype) == ((5, 3, 8, 8), np.uint8)
    assert rows.next_obs.image[:, 0, 0, 0].tolist() == rows.next_obs.speed[:, 0].tolist() == [1, 2, 3, 1, 2]
    flat = {f"{name}/{key}": x for name in ("observations", "next_observations") for key, x in nested.pop(name).items()}
    assert_same(rows_of(loaded(as_hdf5(flat | nested), Dashcam)), rows)


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        ([0, 1, 3, 0, 1], spaces.Discrete(4)),
        ([[0.5, 0]] * 5, spaces.Box(-1, 1, (2,))),
        ([0.5, 4, 2, 2, 2], spaces.Box(0.5, 4, (1,))),
        ([0.0, 1, 2, 0, 1], spaces.Discrete(3)),
        ([20.0, 50, 20, 20, 50], spaces.Box(20, 50, (1,))),
        ([20, 50, 20, 20, 50], spaces.Discrete(51)),
        ([[[0.5, 0]]] * 5, spaces.Box(-1, 1, (2,))),
        ([[0, 2]] * 4 + [[1, 0]], spaces.MultiDiscrete([2, 3])),
    ],
)
def test_without_an_env_the_spaces_come_from_the_data(actions, space, caplog):
    caplog.set_level(logging.INFO, "rlpipe")
    env = loaded(two_episodes(actions=np.array(actions)), env=None).uses.describe()
    assert (env.observation_space.shape, env.action_space) == ((1,), space)
    assert "evaluation is skipped" in caplog.text


@pytest.mark.parametrize(
    ("actions", "policy", "space"),
    [
        ([0.0, 1, 2, 0, 1], {"algo": "iql"}, spaces.Box(0, 2, (1,))),
        ([0.0, 1, 2, 0, 1], {"model": {"action_space": "continuous"}}, spaces.Box(0, 2, (1,))),
        ([20.0, 50, 20, 20, 50], {"algo": "cql"}, spaces.Box(20, 50, (1,))),
        ([20.0, 50, 20, 20, 50], {"algo": "discrete_cql"}, spaces.Discrete(51)),
        ([20.0, 50, 20, 20, 50], {"model": {"action_space": "discrete"}}, spaces.Discrete(51)),
    ],
)
def test_whole_floats_are_the_kind_of_action_that_the_policy_takes(actions, policy, space):
    assert loaded(two_episodes(actions=np.array(actions)), env=None, **policy).uses.describe().action_space == space


@pytest.mark.parametrize(
    ("stored", "actions", "layout", "inferred"),
    [
        ((1, 4), (), "auto", (4,)),
        ((4, 1), (), "auto", (4,)),
        ((1, 1), (), "auto", (1,)),
        ((1, 8, 8), (1,), "auto", (1, 8, 8)),
        ((8, 8, 1), (), "auto", (8, 8, 1)),
        ((1, 3, 8, 8), (), "auto", (3, 8, 8)),
        ((1, 5, 5), (1, 1), "auto", (5, 5)),
        ((1, 4), (), "d4rl", (1, 4)),
    ],
)
def test_an_axis_of_one_is_dropped_unless_it_is_an_images_channel(stored, actions, layout, inferred):
    data = two_episodes(observations=np.zeros((5, *stored)), next_observations=None)
    data["actions"] = data["actions"].reshape(5, *actions)
    dataset = open_dataset(dataset_name(data), {}, layout)
    assert describe_dataset(dataset, EnvSettings(), ["discrete"]).observation_space.shape == inferred


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": np.array([0, 1e30, 0, 0, 0])}, r"column actions .* reaches 1e\+30"),
        ({"actions": np.array(list("abcde"))}, "row 0 of the column actions holds 'a'; store numbers"),
        ({"observations": np.full((5, 1), "1")}, "row 0 of the column observations holds"),
        ({"observations": None, **{f"demo_{x}/obs": np.zeros(5) for x in range(2000)}}, "and 1,990 more"),
    ],
)
def test_without_an_env_a_bad_column_is_named_in_a_short_error(changes, message):
    with pytest.raises(UsageError, match=message) as caught:
        loaded(two_episodes(**changes), env=None)
    assert len(str(caught.value)) < 600


def test_masks_are_read_and_a_forbidden_action_is_refused():
    masks = np.array([[1, 0], [1, 1], [0, 1], [1, 1], [0, 1]])
    rows = rows_of(loaded(two_episodes(infos={"action_mask": masks}), env=None))
    assert rows.action_mask.tolist() == masks.tolist()
    assert rows.next_action_mask.tolist() == [[1, 1], [0, 1], [1, 1], [0, 1], [1, 1]]
    with pytest.raises(UsageError, match=r"row 1 of the column actions .* mask forbids"):
        loaded(two_episodes(infos={"action_mask": np.array([[1, 0]] * 5)}), env=None)


def test_a_next_mask_comes_from_its_column_or_from_a_row_that_follows_on():
    masks = np.array([[1, 0], [0, 1], [0, 1], [1, 0], [0, 1]])
    gapped = two_episodes(infos={"action_mask": masks}, next_observations=np.array([[7.0], [2], [3], [1], [2]]))
    assert rows_of(loaded(gapped, env=None)).next_action_mask.tolist() == [[1, 1], [0, 1], [1, 1], [0, 1], [1, 1]]
    given = rows_of(loaded({**gapped, "next_infos": {"action_mask": 1 - masks}}, env=None))
    assert given.next_action_mask.tolist() == (1 - masks).tolist()


def test_a_mask_in_the_observation_counts_actions_that_were_never_taken():
    observations = {"x": np.zeros((5, 1)), "action_mask": np.ones((5, 3), bool)}
    data = two_episodes(observations=observations, next_observations=None)
    assert loaded(data, env=None).uses.describe().action_space == spaces.Discrete(3)


def test_timestamps_are_not_taken_for_categories():
    data = two_episodes(observations={"x": np.zeros((5, 1)), "time": 10**12 + np.arange(5)}, next_observations=None)
    with pytest.raises(UsageError, match=r"observations/time .* env\.obs_keys"):
        loaded(data, env=None)


def test_observations_of_another_scale_and_unread_parts_are_reported(caplog):
    caplog.set_level(logging.INFO, "rlpipe")
    observations = {"image": np.zeros((5, 8, 8, 3)), "speed": np.c_[[1, 10, 900, 1, 1], [0] * 5], "z": np.zeros(5)}
    loaded(two_episodes(observations=observations, next_observations=None), Dashcam)
    assert "row 2 holds 900, which is far outside Box(-9.0, 9.0" in caplog.text
    assert "observations/z are not among" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": None}, "lacks the column rewards"),
        ({"rewards": np.ones(4)}, "column rewards .* has 4 rows, but .* has 5"),
        ({"rewards": np.array([1, 1, 1, np.nan, 1])}, "row 3 of the column rewards holds nan"),
        ({"observations": np.array([[0], [1], [1e300], [0], [1]])}, "row 2 of the column observations holds 1e"),
        ({"observations": np.zeros((5, 3))}, r"column observations .* shape \(3,\), which does not fit Box"),
        ({"observations": [[0], [1], [2, 2], [0], [1]]}, "Row 2 of the column observations has another shape"),
        ({"actions": np.array([0, 1, 1, 0, 2])}, r"row 4 of the column actions holds 2, which is outside Discrete"),
        ({"actions": np.array([0, 0.5, 1, 0, 1])}, "row 1 of the column actions holds 0.5"),
        ({"actions": np.array(list("abcde"))}, "column actions holds .*store numbers"),
        ({"terminals": np.array([0, 0, 7, 0, 1])}, "row 2 of the column terminals holds 7, but a flag is 0 or 1"),
        ({"rewards": torch.ones(5, dtype=torch.bfloat16)}, "column rewards is not a NumPy array"),
        ({"rewards": np.ma.masked_values([1, 1, -9999, 1, 1], -9999)}, "row 2 of the column rewards .* masked"),
        ({"observations": list(np.ma.masked_values([[0], [9], [2], [0], [1]], 9))}, "row 1 of the column observations"),
        ({"rewards": [1, 1, 1, None, 1]}, "row 3 of the column rewards holds a missing"),
        ({"rewards": np.ones((5, 2))}, "column rewards .* one number a row"),
    ],
)
def test_bad_data_is_refused_with_its_column_and_row(changes, message, monkeypatch):
    monkeypatch.setattr("rlpipe.data.datasets.d4rl.CHUNK_BYTES", 50)
    with pytest.raises(UsageError, match=message):
        loaded(two_episodes(**changes))
    assert not Path("run").exists()


def test_a_continuous_action_outside_its_space_is_refused():
    with pytest.raises(UsageError, match=r"row 1 of the column actions holds 5\.1, which is outside"):
        loaded(two_episodes(actions=np.array([5.000001, 5.1, 0, 0, 0])), Dial)


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_pickled_objects_are_never_loaded():
    with pytest.raises(UsageError, match=r"column observations .* Python objects"):
        loaded(as_npz(two_episodes(observations=np.array([Bomb()] * 5))))
    assert len(loaded(as_npz(two_episodes(infos=np.array([Bomb()] * 5)))).buffer) == 5
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("save", [as_npz, as_hdf5])
def test_a_damaged_file_is_named(save):
    path = Path(save(CLEAN))
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UsageError, match=f"Cannot read the dataset .*{path.name}.*damaged"):
        loaded(path, "CartPole-v1")


def test_a_damaged_header_in_an_npz_file_is_named():
    path = Path(as_npz(random_play("CartPole-v1", 2000)))
    path.write_bytes(path.read_bytes().replace(b"), }", b"),  ", 1))
    with pytest.raises(UsageError, match="Cannot read the dataset"):
        loaded(path, "CartPole-v1")


def test_a_changed_byte_in_an_npz_file_is_found():
    path = Path(as_npz(CLEAN))
    data, start = bytearray(path.read_bytes()), zipfile.ZipFile(path).getinfo("rewards.npy").header_offset
    data[start + 400] ^= 1
    path.write_bytes(data)
    with pytest.raises(UsageError, match=r"CRC.*rewards"):
        loaded(path, "CartPole-v1")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.npz", "no dataset file"),
        ("me/absent-v0", "rlpipe downloads nothing"),
        ("data.xlsx", "neither a Minari id"),
    ],
)
def test_a_dataset_that_is_not_there_is_not_looked_for_elsewhere(name, message):
    with pytest.raises(UsageError, match=message):
        loaded(name)


def written_by_minari():
    """The two episodes, of which the first is left unfinished."""

    def episode(steps, terminates):
        ends = np.arange(steps) == steps - 1
        observations = np.arange(steps + 1, dtype=np.float32)[:, None]
        actions = [0, 1, 1][:steps]
        flags = {"terminations": ends & terminates, "truncations": ends & False}
        return EpisodeBuffer(observations=observations, actions=actions, rewards=[1.0] * steps, **flags)

    env = gymnasium.make(EnvSpec("Counter-v0", "tests.toys:Counter"))
    minari.create_dataset_from_buffers("me/counter-v0", [episode(3, False), episode(2, True)], env=env)
    return "me/counter-v0"


def test_what_minari_wrote_is_read():
    loader = loaded(written_by_minari(), env=None)
    assert loader.uses.cfg.env.env_id == "tests.toys:Counter-v0"
    assert_same(rows_of(loader), rows_of(loaded(two_episodes())))


def test_a_minari_dataset_with_other_spaces_than_the_env_is_refused():
    with pytest.raises(UsageError, match=r"dataset me/counter-v0 takes Box.* CartPole-v1 has"):
        loaded(written_by_minari(), "CartPole-v1")


@pytest.mark.parametrize(
    "section",
    [{"env_id": "os:mkdir", "kwargs": {"path": "made"}}, {"env_id": "CartPole-v1", "wrappers": ["os:mkdir"]}],
    ids=["env", "wrapper"],
)
def test_a_dataset_cannot_name_a_function_to_call(section, caplog):
    name = written_by_minari()
    path = Path(os.environ["MINARI_DATASETS_PATH"], name, "data/metadata.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "rlpipe_env": section}))
    assert len(loaded(name, env=None).buffer) == 5
    assert "cannot be used" in caplog.text and not Path("made").exists()
