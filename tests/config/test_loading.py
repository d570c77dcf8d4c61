"""Files and assignments, as people type and save them."""

import codecs
import json
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import yaml

from rlpipe import UsageError
from rlpipe.cli import main
from rlpipe.config import compile_config, load_config
from rlpipe.config.dump import as_yaml
from rlpipe.config.loading import parse_assignment, plain_copy, read_file
from rlpipe.utils.plain import as_data, flattened


@pytest.mark.parametrize("name", ["cartpole_dqn", "cartpole_ppo", "cartpole_ppg", "pendulum_ppo"])
def test_a_preset_compiles_without_a_warning(name, caplog):
    cfg = compile_config(load_config(name))
    assert (cfg.exp_name, cfg.policy.type, caplog.messages) == (name, name[-3:], [])


MEANT = {
    "exp_name": "é",
    "max_env_step": 1_000_000,
    "env": {"stop_value": None, "kwargs": {"wind": 1e-4, "slippery": False}},
    "policy": {
        "type": "ppo",
        "cuda": True,
        "learn": {"batch_size": 64, "learning_rate": 1e-4, "lr_schedule": "linear"},
    },
}
TYPED = {
    ".yaml": """# Größe
---
exp_name: é
max_env_step: 1e6  # a count
env: {stop_value: None, kwargs: {wind: 1e-4, slippery: False}}
policy:
  type: PPO
  cuda: yes
  collect:
  learn:
    <<: [{batch_size: "64"}, {batch_size: 1, learning_rate: 1}]
    learning_rate: 1E-4
policy.learn.lr_schedule: Linear
""",
    ".json": """{
\t"exp_name": "é", "max_env_step": 1e6, "env": {"stop_value": null, "kwargs": {"wind": 1e-4, "slippery": false}},
\t"policy": {"type": "\uff30\uff30\uff2f", "cuda": true, "learn": {"batch_size":"64", "learning_rate": 1e-4,
\t"lr_schedule": "LINEAR"}}
}""",
    ".toml": """exp_name = "é"
max_env_step = 1e6
env = {stop_value = "null", kwargs = {wind = 1e-4, slippery = false}}
[policy]
type = "PPO"
cuda = true
learn = {batch_size = "64", learning_rate = "1e-4", lr_schedule = " linear "}
""",
    ".py": """import numpy as np
main_config = dict(exp_name="é", max_env_step=1e6)
main_config["env"] = dict(stop_value=None, kwargs=dict(wind=1e-4, slippery=False))
main_config["policy"] = dict(cuda=1, learn=dict(batch_size=np.int64(64), learning_rate=1e-4, lr_schedule="Linear"))
create_config = dict(policy=dict(type="PPO"))
assert __name__ != "__main__"
""",
}


def as_utf16(text):
    """As Notepad's "Unicode" and PowerShell's `>` save text."""
    return codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le")


@pytest.mark.parametrize("suffix", TYPED)
def test_every_format_gives_the_same_config(suffix):
    path = Path("mes données (2)", f"配置{suffix.upper()}")
    path.parent.mkdir()
    text = TYPED[suffix]
    saved = [text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig")]
    if suffix in (".yaml", ".json"):
        saved.append(as_utf16(text))
    meant = compile_config(MEANT, {"policy": {"type": "ppo"}} if suffix == ".py" else None)
    for data in saved:
        path.write_bytes(data)
        assert repr(compile_config(load_config(path))) == repr(meant), data[:8]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("NO", "NO"),
        ('"off"', "off"),
        ("007", "007"),
        ("👩\u200d🎨", "👩\u200d🎨"),
        ("2024-01-01", "2024-01-01"),
        ("1e-4", 1e-4),
        ("1_000", 1000),
        ("True", True),
        ("None", None),
        ("[null, a]", [None, "a"]),
    ],
)
def test_an_argument_of_an_env_is_read_as_typed(text, value):
    Path("a.yaml").write_text(f"env:\n  kwargs:\n    x: {text}", encoding="utf-8")
    assert repr(load_config("a.yaml").env.kwargs.x) == repr(value)
    assert repr(parse_assignment(f"env.kwargs.x={text}")[1]) == repr(value)


@pytest.mark.parametrize(("word", "meaning"), [("yes", True), ("No", False), ("off", False), ("none", None)])
def test_a_word_for_a_boolean_or_null_is_refused_only_where_it_could_be_text(word, meaning):
    assert parse_assignment(f"policy.cuda={word}")[1] is meaning
    free_form = ["env.kwargs.x", "policy.learn.optimizer_kwargs.x", "mine", "mine.x"]
    assignments = [f"{key}={word}" for key in free_form] + [f"env.wrappers=[{{Mine: {{x: {word}}}}}]"]
    for text in assignments:
        with pytest.raises(UsageError, match=f'{word} is ambiguous; write {json.dumps(meaning)}, or "{word}"'):
            parse_assignment(text)


def test_assignments_give_that_config_too():
    texts = ["exp_name=é", "max_env_step=1_000_000", "env.stop_value=none", "env.kwargs={wind: 1e-4, slippery: false}"]
    texts += ["policy.type = PPO", "policy.cuda=True", 'policy.learn.batch_size="64"']
    texts += ["policy.learn.learning_rate=1e-4", "policy.learn.lr_schedule=Linear"]
    assert compile_config(load_config({}, dict(map(parse_assignment, texts)))) == compile_config(MEANT)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("run #2: a=b", "run #2: a=b"),
        (r"C:\runs", r"C:\runs"),
        ("(64, 32)", [64, 32]),
        ("1:30", "1:30"),
        ("-.5", -0.5),
        ("*", "*"),
    ],
)
def test_an_assigned_value_is_taken_whole(text, value):
    assert parse_assignment(f"key={text}") == ("key", value)


@pytest.mark.parametrize(
    ("text", "message"),
    [("seed", "takes KEY=VALUE"), ("seed=", "takes KEY=VALUE"), ("a=0,99", "0,99 is ambiguous"), ("a=[1", "expected")],
)
def test_a_bad_assignment_is_explained(text, message):
    with pytest.raises(UsageError, match=message):
        parse_assignment(text)


def test_a_flag_refuses_a_point_between_thousands(capsys):
    with pytest.raises(SystemExit):
        main(["train", "cartpole_dqn", "--steps", "100.000"])
    assert "'100.000' is ambiguous" in capsys.readouterr().err


def test_a_leading_zero_is_not_octal_and_a_name_may_be_digits():
    Path("a.yaml").write_text("seed: 010\nexp_name: 2024\npolicy: {type: dqn}")
    cfg = compile_config(load_config("a.yaml"))
    assert (cfg.seed, cfg.exp_name) == (10, "2024")


def test_an_override_changes_one_use_of_an_anchor():
    Path("a.yaml").write_text("a: &view {max_use: 3}\nb: *view")
    cfg = load_config("a.yaml", {"a.max_use": 5})
    assert (cfg.a.max_use, cfg.b.max_use) == (5, 3)


def test_dots_stay_in_keys_that_are_not_ours():
    given = {"env": {"kwargs": {"a.b": 1}}, "frozen": {"encoder.0.weight": True}}
    assert load_config(given) == given


def test_a_python_file_may_declare_its_encoding():
    Path("a.py").write_bytes("# coding: gbk\nmain_config = {'exp_name': '配置'}".encode("gbk"))
    assert load_config("a.py").exp_name == "配置"


def test_a_function_in_a_python_file_keeps_its_globals():
    Path("a.py").write_text("SIZE = 4\nmain_config = {'mine': lambda: SIZE}")
    assert load_config("a.py").mine() == 4


def test_any_mapping_is_copied_and_written_as_a_dict_is():
    group = {"match": "actor", "scale": 2}
    given = MappingProxyType({"mine": MappingProxyType({"groups": [MappingProxyType(group)]})})
    for plain in (plain_copy(given), as_data(given)):
        assert repr(plain) == repr({"mine": {"groups": [group]}})
    assert repr(flattened(given)) == repr({"mine.groups": [group]})


def test_a_python_file_imports_its_neighbours(monkeypatch):
    monkeypatch.syspath_prepend("elsewhere")  # so that the path is restored
    Path("mine").mkdir()
    Path("mine/shared_by_configs.py").write_text("seed = 4")
    Path("mine/a.py").write_text("from shared_by_configs import seed\nmain_config = dict(seed=seed)")
    assert load_config("mine/a.py").seed == 4


def test_what_is_written_reads_back_the_same():
    texts = ["1e-4", "None", "0,99", "no", "", "1.000", "a\u00a0b", "😀 é", "a\t# b\n", "key:\tvalue", "2024-01-01"]
    given = {"exp_name": "x", "mine": {text or "empty": text for text in texts}, "numbers": [1e-8, 1e22, np.inf]}
    Path("a.yaml").write_text(as_yaml(given), encoding="utf-8")
    Path("a.json").write_text(json.dumps(given))
    assert load_config("a.yaml") == load_config("a.json") == yaml.safe_load(as_yaml(given)) == given


STORED = sorted(Path(__file__).parents[1].glob("run/format1/**/config.yaml"))


def test_stored_configs_read_as_their_writer_pyyaml_meant_them():
    assert STORED
    for path in STORED:
        assert repr(read_file(path)) == repr(yaml.safe_load(path.read_bytes())), path


BAD = [
    ("a.yaml", "policy:\n  nstep: 1\n  nstep: 3", "line 3, policy: the key nstep is repeated"),
    ("a.yaml", "policy:\n  <<: {a: 1}\n  nstep: 1\n  nstep: 3", "line 4, policy: the key nstep is repeated"),
    ("a.yaml", "policy: {nstep: 1}\npolicy.nstep: 3", "policy.nstep is given twice"),
    ("a.yaml", "policy:\n  discount_factor: 0,99", "line 2, policy.discount_factor: 0,99 is ambiguous"),
    ("a.yaml", "policy: {discount_factor: 0,99}", "line 1, policy: a key should be a name, not the number 99; write"),
    ("a.yaml", "max_env_step: 100.000", "100.000 is ambiguous"),
    ("a.yaml", "env:\n  kwargs: {slippery: no}", "line 2, env.kwargs.slippery: no is ambiguous; write false"),
    ("a.yaml", "env: {stop_value:3}", "line 1, env: 'stop_value:3' is read as one key"),
    ("a.yaml", "env:\n\u00a0\u00a0size: 3", r"line 2: '\xa0\xa0size' is read as one key"),
    ("a.yaml", "mine: \u200b3", r"line 1, mine: '\u200b3' has a no-break or invisible space"),
    ("a.yaml", "seed:3\nenv: {}", "the line above is `key: value` with a plain space after the colon"),
    ("a.yaml", "policy:\n  type: dqn\n   nstep: 3", "line 3: mapping values are not allowed here; check the indent"),
    ("a.yaml", "policy:\n\ttype: dqn", r"line 2: found character '\t'"),
    ("a.yaml", "seed: 1\nexp_name\uff1a a\nenv: {}", "from line 2, could not find expected ':'"),
    ("a.yaml", "```yaml\nseed: 1\n```", "delete the Markdown code fence"),
    ("a.yaml", 'exp_name: "C:\\Users"', "a backslash is an escape"),
    ("a.yaml", "seed: 1\n---\nseed: 2", "line 2: expected a single document"),
    ("a.yaml", "éé: é\nenv: \x1b", "line 2: it has the control character U+001B"),
    ("a.yaml", "env: [", "line 1: expected"),
    ("a.yaml", "env: *a", "line 1: found undefined alias 'a'"),
    ("a.yaml", "env: !!python/object:easydict.EasyDict {}", "line 1: could not determine a constructor for the tag"),
    ("a.yaml", "env: !!bool maybe", "a tag, directive or number is not valid"),
    ("a.yaml", "%YAML 1.3\n---\nseed: 1", "a tag, directive or number is not valid"),
    ("a.yaml", "env: {1: 2}", "not the number 1"),
    ("a.yaml", "env: {[a]: 2}", "not a list or a section"),
    ("a.yaml", "env: {items: 2}", "cannot be called 'env.items'"),
    ("a.yaml", "- seed", "it holds ['seed'] rather than keys"),
    ("a.yaml", "# only a comment", "is empty"),
    ("a.yaml", "seed: 1\nexp_name: é # ".encode("cp1252"), "line 2: it is not in UTF-8"),
    ("a.yaml", "seed: 1".encode("utf-16-be"), "save the file as plain text in UTF-8"),
    ("a.yaml", b"PK\3\4\0\0", "save the file as plain text in UTF-8"),
    ("a.json", '{"env": {\n"a": 1,\n"a": 2}}', "the key a is repeated, as 1 and 2"),
    ("a.json", '{"a": 0,99}', "write decimals as 0.99"),
    ("a.json", '{"a": 1\n"b": 2}', "line 2: Expecting ',' delimiter"),
    ("a.json", '{"a": 1 // one\n}', "JSON has no comments"),
    ("a.json", "{\u201cseed\u201d: 1}", "straight quotes"),
    ("a.json", '{\n"exp_name": "é"}'.encode("cp1252"), "line 2: it is not in UTF-8"),
    ("a.toml", "seed = 1\nseed = 2", "line 2: Cannot overwrite a value"),
    ("a.toml", "seed = 1\na = 0,99\n", "write decimals as 0.99"),
    ("a.toml", "seed =\u00a01", "it has a no-break or invisible space"),
    ("a.toml", "type = ppo", "line 1: Invalid value (TOML has true and false in lower case, text in quotes"),
    ("a.toml", as_utf16("seed = 1"), "line 1: it is not in UTF-8"),
    ("a.py", as_utf16("main_config = {}"), "save the file as plain text in UTF-8"),
    ("a.py", "main_config = {'seed': 1,\n'seed': 2}", "line 2: the key seed is repeated"),
    ("a.py", "main_config = dict(seed=1,\nseed=2)", "line 2: keyword argument repeated: seed"),
    ("a.py", "main_config = dict(a=0,99)", "write decimals as 0.99"),
    ("a.py", "\n1 / 0", "line 2: it raised ZeroDivisionError"),
    ("a.py", "raise SystemExit", "line 1: it raised SystemExit"),
    ("a.py", "cfg = {}", "defines no main_config"),
    ("a.py", "\nimport ding.envs", "line 2: it imports ding, which is part of DI-engine"),
    *((f"a{suffix}", "\n", "is empty") for suffix in TYPED),
    ("a.txt", "", "should end in .yaml"),
]
BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28))
MERGE_BOMB = "a0: &a0 {b: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(28))
TOO_LARGE = [
    ("a.yaml", "#" * 2**20 + "\n", "it has 1,048,577 bytes, and the limit for a config is 1,048,576"),
    ("a.yaml", BOMB, "a12: there are more than 20,000 values"),
    ("a.yaml", MERGE_BOMB, "there are more than 20,000 values"),
    ("a.yaml", "env: &a {b: *a}", "more than 32 deep"),
    ("a.yaml", f"a: &a {'x' * 2000}\nb: [{'*a, ' * 600}]", "more than 1,048,576 characters"),
    ("a.json", json.dumps({"a": [0] * 20_000}), "under a, there are more than 20,000 values"),
    ("a.yaml", "a: " + "[" * 5000, "more than 32 deep"),
    ("a.json", '{"a":' * 5000, "more than 32 deep"),
    ("a.toml", "a = " + "[" * 5000, "more than 32 deep"),
    ("a.toml", "a." * 100_000 + "a = 1", "more than 32 deep"),
    ("a.json", json.dumps({"env" + ".a" * 5000: 1}), "more than 32 deep"),
    ("a.py", "main_config = {}\nmain_config['a'] = main_config", "more than 32 deep"),
    ("a.py", "a = [1]\nfor _ in range(30): a = [a, a]\nmain_config = {'a': a}", "more than 20,000 values"),
]


@pytest.mark.parametrize(("name", "text", "message"), BAD + TOO_LARGE, ids=lambda value: ascii(value)[1:30])
def test_a_bad_file_is_named_with_the_place_and_the_cause(name, text, message):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(UsageError, match=name) as raised:
        load_config(name)
    assert message in str(raised.value)


def test_a_bad_value_names_its_file_unless_it_was_overridden(capsys):
    Path("a.json").write_text('{"policy": {"type": "dqn", "discount_factor": "0,99"}}')
    assert main(["config", "a.json", "--set", "seed=-1"]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert first.startswith("error: seed is -1")
    assert second.startswith("a.json: policy.discount_factor is '0,99', but it should be a number; write decimals as")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"Policy": {"type": "dqn"}}, r"did you mean policy\?"),
        ({"policy": None, "type": "dqn"}, "move it to .*policy.type"),
    ],
)
def test_a_missing_algorithm_is_traced_to_its_slip(given, message):
    with pytest.raises(UsageError, match=message):
        compile_config(given)


def test_an_override_does_not_change_the_section_that_an_earlier_one_gave():
    section = {"learn": {"batch_size": 8}}
    assert load_config({}, {"policy": section, "policy.learn.batch_size": 4}).policy.learn.batch_size == 4
    assert section == {"learn": {"batch_size": 8}}
