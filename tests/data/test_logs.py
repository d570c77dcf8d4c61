"""Logs under other column names, and as DataFrames, CSV and Parquet files: each reads as D4RL's form does."""

from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import rlpipe
from rlpipe import UsageError
from tests.data.test_datasets import as_hdf5, as_npz, assert_same
from tests.recorded import loaded, rows_of

CLEAN = {
    "observations": np.array([[0.5, -1], [1.25, 2], [2, 3], [0, 4], [1, 5]]),
    "actions": np.array([0, 1, 1, 0, 1]),
    "rewards": np.array([1, 0.5, 1, -2.125, 1000]),
    "terminals": np.array([False, False, False, False, True]),
    "timeouts": np.array([False, False, True, False, False]),
}
OBS, ACTIONS, REWARDS, TERMINALS, TIMEOUTS = CLEAN.values()
STEPS = {"obs": OBS, "action": ACTIONS, "reward": REWARDS}
CSV = """\
obs_0,obs_1,action,reward,terminated,truncated
0.5,-1,0,1,False,False
1.25,2,1,0.5,False,False
2,3,1,1,False,True
0,4,0,-2.125,False,False
1,5,1,1000,True,False
"""
SEMICOLONS = CSV.replace(",", ";")


def read(dataset, **policy):
    return rows_of(loaded(dataset, env=None, **policy), nstep=2, gamma=0.5)


def as_csv(text, name="log.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def frame(cell=np.array):
    return pd.DataFrame({**CLEAN, "observations": list(map(cell, OBS.tolist())), "note": ["a", None, "c", "d", "e"]})


def as_parquet(table):
    table.to_parquet("log.parquet")
    return "log.parquet"


FORMS = {
    "usual names": lambda: STEPS | {"terminateds": TERMINALS, "truncateds": TIMEOUTS},
    "done and truncated": lambda: as_npz(STEPS | {"dones": TERMINALS | TIMEOUTS, "timeouts": TIMEOUTS}),
    "done and terminated": lambda: as_hdf5(STEPS | {"done": TERMINALS | TIMEOUTS, "terminated": TERMINALS}),
    "episode": lambda: as_npz(STEPS | {"episode": np.array([7, 7, 7, 3, 3]), "done": TERMINALS}),
    "is_done": lambda: STEPS | {"episode": [7, 7, 7, 3, 3], "is_done": TERMINALS},
    "a mask that hides nothing": lambda: CLEAN | {"rewards": np.ma.masked_values(REWARDS, -9999)},
    "Series of arrays": lambda: CLEAN | {"observations": pd.Series(list(OBS))},
    "DataFrame": frame,
    "nullable dtypes": lambda: frame().convert_dtypes(),
    "episode as the index": lambda: frame().drop(columns="timeouts").set_index(pd.Index(list("aaabb"), name="episode")),
    "Parquet": lambda: as_parquet(frame()),
    "decimals": lambda: as_parquet(frame().assign(rewards=list(map(Decimal, REWARDS)))),
    "a column of words for totals": lambda: as_csv(frame().assign(note="mean").to_csv()),
    "a note of several lines": lambda: as_csv(frame().assign(note="slow,\n" * 9 + "then fast").to_csv()),
    "CSV": lambda: as_csv(CSV),
    "arrays in cells": lambda: as_csv(frame().to_csv()),
    "lists in cells": lambda: as_csv(frame(list).to_csv()),
    "tabs": lambda: as_csv(CSV.replace(",", "\t"), "log.TSV"),
    "decimal commas": lambda: as_csv(SEMICOLONS.replace(".", ",")),
    "Windows": lambda: as_csv(CSV.replace("\n", "\r\n"), encoding="utf-8-sig"),
    "title and empty rows": lambda: as_csv("Reward, by state\n\n" + CSV.replace("True\n", "True\n\n,,,,,\n \n")),
    "letter case": lambda: as_csv(CSV.upper().replace("_", " ").replace(",", " , ")),
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", FORMS)
def test_a_log_reads_as_the_clean_arrays_do(name, monkeypatch):
    clean = read(CLEAN)
    monkeypatch.setattr("rlpipe.data.datasets.d4rl.CHUNK_BYTES", 100)
    assert_same(read(FORMS[name]()), clean)


def test_next_obs_is_read_so_that_no_transition_crosses_a_reset():
    rows = rows_of(loaded(STEPS | {"next_obs": OBS + 1, "terminals": TERMINALS, "truncateds": TIMEOUTS}, env=None))
    assert (rows.next_obs.tolist(), rows.truncated.tolist()) == ((OBS + 1).tolist(), TIMEOUTS.tolist())


def test_next_observations_are_read_beside_a_state_and_a_next_state():
    data = CLEAN | {"next_observations": OBS + 1, "state": -OBS, "next_state": -OBS}
    assert rows_of(loaded(data, env=None)).next_obs.tolist() == (OBS + 1).tolist()


def test_done_alone_is_a_termination_and_an_episode_alone_a_truncation(caplog):
    ends, steps = (TERMINALS | TIMEOUTS).tolist(), STEPS | {"next_obs": OBS}
    assert rows_of(loaded(steps | {"done": ends}, env=None)).terminated.tolist() == ends
    rows = rows_of(loaded(steps | {"episode": [0, 0, 0, 1, 1]}, env=None))
    assert (rows.truncated.tolist(), rows.terminated.any()) == (ends, False)
    assert "lacks terminals" in caplog.text


def test_numbered_columns_are_ordered_by_number():
    data = {f"obs_{number}": np.full(5, float(number)) for number in (10, 2, 1)}
    assert read(data | {"act": ACTIONS, "rew": REWARDS, "done": TERMINALS}).obs[0].tolist() == [1, 2, 10]


def test_a_setting_names_the_columns_and_a_run_resumes_with_it():
    header = "Temp,Flow,valve,Profit (EUR),failed,stop\n"
    names = {"obs": ["Temp", "flow"], "actions": "valve", "rewards": "Profit (EUR)", "terminals": "failed"}
    names |= {"timeouts": "stop"}
    log = as_csv(header + CSV.partition("\n")[2])
    assert_same(read(log, dataset_columns=names), read(CLEAN))
    cfg = {"policy": {"type": "bc", "dataset_columns": names, "learn": {"batch_size": 2}}}
    assert rlpipe.resume(rlpipe.train(cfg, dataset=log, updates=1), updates=2).summary["train_iter"] == 2


def test_one_column_of_whole_observations_is_a_vector_if_it_is_named_in_a_list():
    loader = loaded(as_csv("obs,act,rew,done\n20,0,1,1\n350,1,1,1\n"), env=None, dataset_columns={"obs": ["obs"]})
    assert loader.uses.describe().observation_space == spaces.Box(-np.inf, np.inf, (1,))


def test_set_points_that_a_spreadsheet_saved_without_decimals_are_continuous():
    log = as_csv("obs,action,reward,done\n0.5,20,1,1\n0.7,50,1,1\n")
    assert loaded(log, env=None).uses.describe().action_space == spaces.Box(20, 50, (1,))


@pytest.mark.parametrize(
    ("changes", "names", "message"),
    [
        ({}, {}, "lacks the column terminals; .* done or episode"),
        ({"done": TERMINALS}, {"rewards": "rewrd"}, "names rewrd, .* did you mean reward"),
        ({"done": TERMINALS}, {"profit": "reward"}, "profit is not a column that is read"),
        ({"Done": TERMINALS, "DONE": TIMEOUTS}, {}, "has Done, DONE, each of which"),
        ({"done": TERMINALS, "obs2": OBS}, {}, "has obs, obs2, each of which"),
        ({"done": TERMINALS, "TimeLimit.truncated": TIMEOUTS}, {}, r"set policy\.dataset_columns\.timeouts"),
        ({"done": TERMINALS, "state": -OBS, "next_state": -OBS}, {}, "has next_state, which may hold"),
        ({"done": TERMINALS, "raw": -OBS, "next_obs": OBS}, {"obs": "raw"}, "has next_obs, which may hold"),
        ({"done": TERMINALS, "day": np.zeros(5, "datetime64[D]")}, {"obs": ["obs", "day"]}, "column day holds '1970"),
        ({"done": np.array(["no"] * 5)}, {}, "column dones holds 'no'; store numbers"),
        ({"episode": [0, 1, 0, 1, 0]}, {}, "row 2 of the column episodes holds 0 again"),
        ({"episode": [0, np.nan, 0, 1, 1]}, {}, "row 1 of the column episodes holds no value"),
    ],
)
def test_a_column_that_is_missing_or_in_doubt_is_refused(changes, names, message):
    with pytest.raises(UsageError, match=message):
        read(STEPS | changes, dataset_columns=names)


ONE_END = STEPS | {"done": TERMINALS}
TIMES = pd.date_range("2024-01-09", periods=5, tz="UTC")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("save", [pd.DataFrame, lambda data: as_csv(pd.DataFrame(data).to_csv(sep=";", decimal=","))])
@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("step", [0, 1, 10, 2, 3], "step holds 2, which is earlier"),
        ("Time", [0.5, 1.5, 1.25, 2, 3], "Time holds 1.25, which is earlier"),
        ("timestamp", TIMES[::-1], "timestamp holds 2024-01-12.* which is earlier"),
        ("env_id", [0, 1, 0, 1, 0], "env_id holds 1, unlike the row before"),
        ("trajectory", list("aaabb"), "trajectory holds b, unlike the row before"),
        ("episode_starts", [1, 0, 0, 1, 0], "episode_starts holds 1, but the row before ends no episode"),
        ("is_last", TERMINALS | TIMEOUTS, "is_last holds True, but no column"),
    ],
)
def test_rows_that_another_column_shows_not_to_follow_each_other_are_refused(name, values, message, save):
    data = ONE_END | {"obs": OBS[:, 0], name: values}
    with pytest.raises(UsageError, match=message):
        read(save(data))
    assert len(read(save(data), dataset_columns={"ignore": name})) == 5
    assert len(read(save(data | {"next_obs": OBS[:, 1]}))) == 5


def test_times_and_ids_that_agree_with_the_ends_change_nothing():
    others = {"step": [0, 1, 2, 0, 1], "timestamp": TIMES, "run": list("aaabb"), "is_first": [1, 0, 0, 1, 0]}
    others |= {"date": ["31/1/24", "1/2/24", None, "", "x"], "agent": [np.nan] * 5, "t": [[1], [1, 2]], "env": "Cart"}
    assert_same(read(CLEAN | others), read(CLEAN))


def test_a_log_with_its_newest_row_first_is_refused():
    with pytest.raises(
        UsageError, match="row 3 of the column episodes holds the episode that the row before has ended"
    ):
        read(frame().assign(episode=list("aaabb")).iloc[::-1])


def test_a_row_for_the_final_observation_is_no_step():
    data = STEPS | {"episode": [0, 0, 0, 1, 1], "done": [0, 1, 0, 0, 1]}
    assert rows_of(loaded(data, env=None)).obs.tolist() == OBS[[0, 1, 3, 4]].tolist()


def test_an_episode_may_be_named_by_a_date():
    days = [time.date() for time in TIMES[[0, 0, 0, 1, 1]]]
    assert_same(read(as_parquet(frame().drop(columns="timeouts").assign(episode=days))), read(CLEAN))


def test_null_leaves_a_column_unread():
    data = CLEAN | {"episode": [0, 1, 0, 1, 0], "next_state_guess": OBS}
    assert_same(read(data, dataset_columns={"episodes": None, "next_observations": None}), read(CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CSV.replace("\n2,3,1,1,", "\n\n \n2,3,1,,"), "line 8 of the column reward holds no value"),
        (CSV.replace("1000", "n/a"), "line 6 of the column reward holds 'n/a'"),
        (CSV.replace("1000", '"1,000"'), "line 6 of the column reward holds '1,000'; its comma"),
        (SEMICOLONS.replace(".", ",").replace("1000", "1.000"), "line 6 of the column reward holds '1.000'"),
        (CSV.replace(".", ","), "line 2 has 7 cells, but the header has 6"),
        ("obs,action,reward,done\n1,0,(2.5),1\n", r"line 2 of the column reward holds '\(2\.5\)'"),
        (CSV[:-12], "line 6 has 4 cells"),
        (CSV + "Total,,,1000.375,,\n", "line 7 holds totals"),
        (CSV.replace("obs_1", "obs_0"), "2 columns named 'obs_0'"),
        ("obs,action,reward,done\n[1 2],0,1,0\n[1 ...],0,1,1\n", r"line 3 of the column obs holds '\.\.\.'"),
        ("obs,action,reward,done\n[1 2],0,1,0\n[1],0,1,1\n", "line 3 of the column obs .* 2 numbers"),
        ("obs;action;reward;done\n[0,5 1,5];0;1;1\n", "line 2 of the column obs .* decimal point"),
        ('obs,action,reward,done,note\n1,0,1,0,a\n2,0,1,0,"b\n3,0,1,1,c\n', "line 3 has a quotation mark"),
        ('obs,note,action,reward,done\n1,"a,0,1,0\n2,b",0,1,1\n', "line 2 has a quotation mark"),
        ("obs,action,reward,done\n", "has no rows"),
        ("1,2,3\n", "has no header"),
    ],
)
def test_a_csv_that_cannot_be_read_for_sure_is_refused_with_its_line(text, message):
    with pytest.raises(UsageError, match=message):
        read(as_csv(text))


def test_a_csv_in_another_encoding_and_a_damaged_parquet_file_are_named():
    with pytest.raises(UsageError, match=r"log\.csv: 'utf-8' codec .* UTF-8"):
        read(as_csv(CSV, encoding="utf-16"))
    with pytest.raises(UsageError, match=r"Cannot read the dataset .*log\.parquet"):
        read(as_csv(CSV, "log.parquet"))


def test_a_folder_of_parquet_files_is_not_called_missing():
    frame().to_parquet("log.parquet", partition_cols=["actions"])
    with pytest.raises(UsageError, match=r"log\.parquet is a folder"):
        read("log.parquet")
