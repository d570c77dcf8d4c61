"""What becomes of each kind of key."""

import copy
import json
from pathlib import Path

import pytest
from easydict import EasyDict

import rlpipe
from rlpipe import UsageError
from rlpipe.config import Config, compile_config, load_config
from rlpipe.config.dump import as_yaml
from rlpipe.model import DQN
from rlpipe.policy import DQNPolicy
from rlpipe.reward_model import RndRewardModel
from tests.kit import settings


def compiled(overrides, algo="dqn"):
    return compile_config(settings(algo, overrides))


def test_defaults_and_shapes_are_filled_in_and_nothing_else_changes():
    given = settings("ppo", {"env.env_id": "Pendulum-v1"})
    before = copy.deepcopy(given)
    cfg = compile_config(given)
    assert (type(cfg), cfg.seed, cfg.max_env_step, cfg.policy.learn.clip_ratio) == (Config, 0, None, 0.2)
    model = cfg.policy.model
    assert (model.obs_shape, model.action_shape, model.action_space) == ([3], 1, "continuous")
    assert given == before
    assert compile_config(cfg) == cfg
    assert list(Path().iterdir()) == []


def test_known_keys_with_no_bearing_are_ignored_in_silence(caplog):
    cfg = compiled({"policy.collect.unroll_len": 1, "env.manager.shared_memory": True, "policy.model.norm_type": None})
    DQN(**cfg.policy.model)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("policy.collect.unroll_len", 8, "policy.collect.unroll_len is 8, but this algorithm supports only 1"),
        ("policy.learn.bacth_size", 8, "did you mean policy.learn.batch_size?"),
        ("policy.learn.optimiser", "sgd", "did you mean policy.learn.optimizer?"),
        ("policy.init_form", "runs/expert", "did you mean policy.init_from?"),
        ("policy.devise", "cuda", "did you mean policy.device?"),
        ("device", "cuda", "wrong section; move it to policy.device"),
        ("learn", {"batch_size": 8}, "wrong section; move it to policy.learn"),
        ("kwargs", {"size": 8}, "wrong section; move it to env.kwargs"),
        ("policy.lern", {}, "did you mean policy.learn?"),
        ("policy.model.duelling", True, "did you mean policy.model.dueling?"),
        ("policy.model.action_shpae", 2, "did you mean policy.model.action_shape?"),
        ("env.stop_val", 3, "did you mean env.stop_value?"),
        ("evn", {"env_id": "CartPole-v1"}, "did you mean env?"),
        ("metric", {"every_steps": 5}, "did you mean metrics?"),
        ("sede", 3, "did you mean seed?"),
        ("policy.batch_size", 8, "wrong section; move it to policy.learn.batch_size"),
        ("stop_value", 3, "wrong section; move it to env.stop_value"),
        ("env.seed", 3, "wrong section; move it to seed"),
        ("policy.learn.lr", 0.1, "did you mean policy.learn.learning_rate?"),
        ("gamma", 0.5, "did you mean policy.discount_factor?"),
        ("steps", 5000, "did you mean max_env_step?"),
        ("env.eval_env", "CartPole-v1", "did you mean env.eval_env_id?"),
        ("env.max_episode_steps", 50, "write env.kwargs.max_episode_steps"),
        ("curiosity", 0.5, "in a top-level section, such as mine.curiosity"),
        ("policy.learn.curiosity", 0.5, "Declare a key of your own in the Settings"),
        ("policy.learn.learning_rate_actor", 1, "is not a setting; policy.learn has"),
        ("env.collector_env_num", 1e8, "should be less than or equal to 1048576"),
        ("policy.model.head_layer_num", 1e7, "should be less than or equal to 1000"),
        ("policy.model.encoder_hidden_size_list", [1e7], "should be less than or equal to 65536"),
        ("checkpoint.compress", True, "checkpoint has train_freq, keep"),
        ("policy.learn.batch_size", 0, "policy.learn.batch_size is 0, but it should be greater than or equal to 1"),
        ("policy.learn.batch_size", True, "is True, but it should be a number"),
        ("policy.discount_factor", 1.5, "is 1.5, but it should be less than or equal to 1"),
        ("policy.learn.learning_rate", float("nan"), "policy.learn.learning_rate is nan"),
        ("policy.learn", 3, "policy.learn is 3, but it should be a section"),
        ("policy", 3, "policy is 3, but it should be a section"),
        ("policy.type", "sarsa", "There is no algorithm 'sarsa'; choose from"),
        ("policy.model.action_shape", 5, "policy.model.action_shape is 5, but Counter-v0 needs 2"),
    ],
)
def test_a_wrong_key_or_value_is_an_error_with_its_fix(key, value, message):
    with pytest.raises(UsageError) as raised:
        compiled({key: value})
    assert message in str(raised.value)


def test_all_mistakes_are_reported_at_once():
    with pytest.raises(UsageError) as raised:
        compiled({"sede": 1, "policy.nstep": 0, "max_env_step": -1})
    assert sorted(line.split()[0] for line in str(raised.value).splitlines()) == [
        "max_env_step", "policy.nstep", "sede",
    ]  # fmt: skip


def test_an_unknown_model_key_is_an_error_unless_the_user_supplies_the_model(caplog):
    cfg = compiled({"policy.model.attention_heads": 4})
    with pytest.raises(UsageError, match=r"no setting policy\.model\.attention_heads"):
        DQNPolicy(cfg.policy)
    DQNPolicy(cfg.policy, DQN(1, 2))
    assert (cfg.policy.model.attention_heads, caplog.messages) == (4, [])


def test_ten_million_critics_are_refused():
    with pytest.raises(UsageError, match=r"num_critics is 10000000\.0, but it should be less than or equal to 1024"):
        compiled({"policy.model.num_critics": 1e7}, "tqc")


def test_an_unused_key_cannot_be_assigned_to_a_compiled_config():
    cfg = copy.deepcopy(compiled({}))
    for section, key, value in (cfg.policy.learn, "lr", 0.1), (cfg, "lr", 0.1), (cfg.policy, "learn", {"lr": 0.1}):
        with pytest.raises(UsageError, match=r"did you mean policy\.learn\.learning_rate"):
            setattr(section, key, value)
    cfg.mine, cfg.policy.multi_gpu = {"rate": 1}, True
    assert cfg.mine.rate == 1


def test_di_engines_own_example_key_is_accepted():
    assert compiled({"example": "pong_ppo_seed0_ddp_avgsplit"}).example == "pong_ppo_seed0_ddp_avgsplit"


def test_rnds_section_warns_of_di_engines_keys_and_refuses_others(caplog):
    rnd = {"policy.rnd_exploration.weight": 1}
    compiled({**rnd, "reward_model.obs_norm": True})
    RndRewardModel({"obs_shape": 2, "obs_norm": True})
    assert [message.endswith("obs_norm") for message in caplog.messages] == [True, True]
    with pytest.raises(UsageError, match=r"did you mean reward_model\.batch_size"):
        compiled({**rnd, "reward_model.batchsize": 1})
    with pytest.raises(UsageError, match=r"no setting wieght; it has obs_shape, weight"):
        RndRewardModel({"obs_shape": 2, "wieght": 1})


def test_a_run_that_had_unused_keys_resumes_with_them():
    run = rlpipe.train(settings("dqn", {"policy.rnd_exploration.weight": 1}), steps=8, out="run")
    had = {"gamma": 0.5, "policy.learn.lr": 1, "env.difficulty": 2, "policy.rnd_exploration.depth": 3}
    origin = json.loads(run.origin_path.read_text())
    origin["config"] = load_config(origin["config"], had)
    run.origin_path.write_text(json.dumps(origin))
    run.config_path.write_text(as_yaml(origin["config"]))
    assert rlpipe.resume(run, steps=16).summary["env_step"] == 16


@pytest.mark.parametrize("name", ["curiosity", "rnd", "ens", "sweep", "speed", "metric", "optimizer", "encoder"])
def test_other_sections_at_the_top_are_kept_in_silence(name, caplog):
    assert compiled({f"{name}.batch_size": 3})[name].batch_size == 3
    assert caplog.messages == []


SHAPES = {"model.obs_shape": 6, "model.action_shape": 3, "cuda": False}
HEADS = {"model.actor_head_hidden_size": 16, "model.critic_head_hidden_size": 16}
CLIPPED = {"learn.value_weight": 1, "learn.entropy_weight": 0.1, "learn.clip_ratio": 0.1, "collect.unroll_len": 1}
CLIPPED |= {"collect.discount_factor": 0.8, "collect.gae_lambda": 0.7, **HEADS}
DING_POLICIES = {
    "dqn": {"nstep": 2, "discount_factor": 0.9, "model.dueling": False, "other.replay_buffer.replay_buffer_size": 99}
    | {"other.eps": {"type": "exp", "start": 0.5, "end": 0.2, "decay": 70}},
    "ppg_offpolicy": CLIPPED
    | {"other.replay_buffer.multi_buffer": True}
    | {f"other.replay_buffer.{view}": {"replay_buffer_size": 50, "max_use": 4} for view in ("policy", "value")},
    "ppo": CLIPPED
    | {"recompute_adv": False, "multi_gpu": True, "action_space": "discrete", "model.action_space": "discrete"}
    | {"learn.update_per_collect": 1, "learn.adv_norm": False, "learn.value_norm": False, "learn.ignore_done": True}
    | {"learn.grad_clip_type": "clip_norm", "learn.grad_clip_value": 2, "model.obs_shape": [2, 40, 40]},
}


@pytest.mark.parametrize("algo", DING_POLICIES)
def test_settings_in_the_shape_of_di_engines_raise_no_warning(algo, caplog):
    policy = {**SHAPES, "learn.learning_rate": 0.01, "eval.evaluator.eval_freq": 7, **DING_POLICIES[algo]}
    main = settings(algo, {f"policy.{key}": value for key, value in policy.items()} | {"env.stop_value": 9})
    del main.policy["type"], main.env["env_id"]
    create = EasyDict(env={"type": "toy"}, env_manager={"type": "base"}, policy={"type": algo})
    cfg = compile_config(main, create_cfg=create, auto=True)
    assert (cfg.policy.type, cfg.policy.eval.evaluator.eval_freq, cfg.env.stop_value) == (algo[:3], 7, 9)
    assert caplog.messages == []
