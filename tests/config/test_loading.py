from pathlib import Path

import pytest

from rlpipe import UsageError
from rlpipe.config import compile_config, load_config
from rlpipe.config.loading import parse_assignment


@pytest.mark.parametrize("name", ["cartpole_dqn", "cartpole_ppo", "cartpole_ppg", "pendulum_ppo"])
def test_a_preset_compiles_without_a_warning(name, caplog):
    cfg = compile_config(load_config(name))
    assert (cfg.exp_name, cfg.policy.type, caplog.messages) == (name, name[-3:], [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mine.yaml", "seed: 3\npolicy: {type: dqn}"),
        ("mine.json", '{"seed": 3, "policy": {"type": "dqn"}}'),
        ("mine.toml", 'seed = 3\n[policy]\ntype = "dqn"'),
        ("mine.py", "main_config = dict(seed=3)\ncreate_config = dict(policy=dict(type='dqn'))"),
    ],
)
def test_each_file_format_gives_the_same_config(name, text):
    Path(name).write_text(text)
    assert load_config(name) == {"seed": 3, "policy": {"type": "dqn"}, "exp_name": "mine"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "env: [", "Cannot read a.yaml"),
        ("a.yaml", "", "holds no settings"),
        ("a.yaml", "env: {1: 2}", "cannot be called env.1"),
        ("a.json", "{", "Cannot read a.json"),
        ("a.toml", "=", "Cannot read a.toml"),
        ("a.py", "1 / 0", "raised ZeroDivisionError"),
        ("a.py", "", "defines no main_config"),
        ("a.txt", "", "should end in .yaml"),
    ],
)
def test_a_bad_file_is_explained(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(UsageError, match=message):
        load_config(name)


def test_assignments_read_numbers_as_people_write_them():
    texts = ["max_env_step=1e6", "policy.learn.learning_rate=3e-4", "env.stop_value=null", "seed=1_000"]
    cfg = compile_config(load_config("cartpole_dqn", dict(map(parse_assignment, texts))))
    assert (cfg.max_env_step, cfg.policy.learn.learning_rate, cfg.env.stop_value, cfg.seed) == (10**6, 3e-4, None, 1000)
