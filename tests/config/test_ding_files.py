"""Config files in the form that DI-engine's have."""

import json
from pathlib import Path

import pytest

import rlpipe
from rlpipe import UsageError
from rlpipe.cli import main
from rlpipe.config import compile_config, load_config
from rlpipe.config.retired import successor
from rlpipe.model import QAC
from rlpipe.utils.dotted import lookup

pytestmark = pytest.mark.filterwarnings("ignore:.*is out of date")

FORM = """
from easydict import EasyDict
import torch.nn as nn

main_config = EasyDict(
    exp_name='mine_seed0',
    env=dict(collector_env_num=2, evaluator_env_num=1, n_evaluator_episode=1, {env}),
    policy=dict(cuda=False, {policy}),
)
create_config = EasyDict(
    env=dict(type={kind!r}, import_names=['dizoo.somewhere']),
    env_manager=dict(type='base'),
    policy=dict(type={algo!r}),
    replay_buffer=dict(type='naive'),
)

if __name__ == "__main__":
    from ding.entry import serial_pipeline
    serial_pipeline((main_config, create_config), seed=0)
"""


def written(kind, algo, env="", policy=""):
    Path("mine_config.py").write_text(FORM.format(kind=kind, algo=algo, env=env, policy=policy))
    return "mine_config.py"


def compiled(*args, **parts):
    return compile_config(load_config(written(*args, **parts)))


@pytest.mark.parametrize(
    ("kind", "algo", "env", "policy"),
    [
        ("cartpole", "ppg_offpolicy", "stop_value=195", "learn=dict(batch_size=8), collect=dict(n_sample=16)"),
        ("pendulum", "dqn", "continuous=False", "model=dict(obs_shape=3, action_shape=11), learn=dict(batch_size=8)"),
        (
            "pendulum",
            "ppo",
            "act_scale=True",
            "action_space='continuous', collect=dict(n_sample=16, unroll_len=1), learn=dict(epoch_per_collect=1), "
            "model=dict(obs_shape=3, action_shape=1, activation=nn.Tanh(), bound_type='tanh')",
        ),
    ],
    ids=lambda text: text[:12],
)
def test_a_file_trains_and_its_run_evaluates(kind, algo, env, policy):
    assert main(["train", written(kind, algo, env, policy), "--steps", "32", "--out", "run"]) == 0
    assert json.loads(Path("run/summary.json").read_text())["train_iter"] > 0
    assert main(["eval", "run", "--episodes", "1"]) == 0


def test_what_is_not_honoured_is_listed_in_one_warning(caplog):
    env = "replay_path='video', act_scale=True, norm_obs=dict(use_norm=True), norm_reward=dict(use_norm=False)"
    compiled("pendulum", "ppo", env, "load_path='best.pth.tar', model=dict(bound_type='tanh'), on_policy=True")
    unused = "env.replay_path, env.norm_obs, policy.load_path, policy.model.bound_type"
    assert caplog.messages == [f"rlpipe does not use these settings: {unused}"]


def test_keys_that_are_left_out_have_di_engines_defaults_and_overrides_win():
    path = written("cartpole", "dqn", "stop_value=float('inf')", "other=dict(eps=dict(end=0.2))")
    cfg = compile_config(load_config(path, {"policy.learn.update_per_collect": 7}))
    assert cfg.policy.other.eps == {"type": "exp", "start": 0.95, "end": 0.2, "decay": 10_000}
    assert (cfg.policy.discount_factor, cfg.policy.learn.update_per_collect) == (0.97, 7)
    assert (cfg.env.env_id, cfg.env.stop_value) == ("CartPole-v0", None)


def test_sac_and_td3_keep_their_settings_and_networks(caplog):
    model = "model=dict(twin_critic=True, action_space='reparameterization', actor_head_hidden_size=32)"
    sac = compiled("pendulum", "sac", "", f"{model}, learn=dict(discount_factor=0.9, reparameterization=True)").policy
    assert (sac.discount_factor, sac.learn.alpha, sac.random_collect_size) == (0.9, 0.2, 10_000)
    assert [len(bias) for bias in QAC(**sac.model).actor.parameters() if bias.ndim == 1] == [32, 32, 2]
    learn = "learning_rate_actor=0.1, learning_rate_critic=0.2, noise=False, noise_range=dict(min=-0.3, max=0.3)"
    td3 = compiled("pendulum", "td3", "", f"model=dict(action_space='regression'), learn=dict({learn})").policy.learn
    assert (td3.learning_rate_policy, td3.learning_rate_q, td3.noise_sigma, td3.noise_clip) == (0.1, 0.2, 0, 0.3)
    assert caplog.messages == []
    with pytest.raises(UsageError, match="twin_critic is False, but this algorithm supports only True"):
        compiled("pendulum", "td3", "", "model=dict(twin_critic=False)")


@pytest.mark.parametrize(("weighs", "beta_and_steps"), [(True, (0.4, 100_000)), (False, (0, 0))])
def test_qrdqn_has_quantiles_and_priorities_weigh_the_loss_only_if_asked(weighs, beta_and_steps, caplog):
    policy = compiled("cartpole", "qrdqn", "", f"priority=True, priority_IS_weight={weighs}").policy
    assert (policy.type, policy.model.num_quantiles, policy.model.dueling, caplog.messages) == ("dqn", 32, False, [])
    assert (policy.other.replay_buffer.beta, policy.other.replay_buffer.anneal_step) == beta_and_steps


def test_an_envs_own_settings_reach_gymnasium():
    lake = compiled("frozen_lake", "dqn", "env_id='FrozenLake-v1', desc=None, map_name='8x8', is_slippery=False")
    assert (lake.env.kwargs, lake.policy.model.obs_shape) == ({"map_name": "8x8", "is_slippery": False}, [64])
    taxi = compiled("taxi", "dqn", "max_episode_steps=60", "model=dict(obs_shape=34)")
    assert (taxi.env.kwargs, taxi.policy.model.obs_shape) == ({"max_episode_steps": 60}, [500])


def test_an_env_type_of_di_engines_own_needs_an_id(caplog):
    with pytest.raises(UsageError, match=r"mine_config\.py: create_config\.env\.type is 'smac'.*set env\.env_id"):
        compiled("smac", "dqn")
    assert compiled("mine", "dqn", "env_id='Acrobot-v1'").policy.model.action_shape == 3
    assert caplog.messages == ["rlpipe does not use these settings: env.type"]


def test_a_retired_env_becomes_its_successor_with_that_shape(caplog):
    cfg = compiled("mujoco", "ppo", "env_id='Ant-v3'", "model=dict(obs_shape=111, action_shape=8)")
    assert (cfg.env.env_id, cfg.policy.model.obs_shape) == ("Ant-v5", [105])
    (warning,) = caplog.messages
    assert "retired Ant-v3, so this run uses Ant-v5" in warning


def test_only_ids_that_no_longer_run_have_a_successor():
    assert (successor("LunarLander-v2"), successor("Pendulum-v0")) == ("LunarLander-v3", "Pendulum-v1")
    assert not any(map(successor, ["CartPole-v0", "CartPole-v9", "Hopper-v4", "Maze-v0", "mine:LunarLander-v2", ""]))


# The last two values: what the key becomes in DI-engine's dialect, and its default in a config of ours.
MEANINGS = [
    ("atari", "ppo", "env_id='PongNoFrameskip-v4'", "", "env.auto_fire", True, False),
    ("pendulum", "ppo", "", "action_space='continuous'", "policy.model.log_std_init", -0.5, 0),
    ("cliffwalking", "dqn", "", "", "env.kwargs", {"max_episode_steps": 300}, {}),
    ("cartpole", "dqn", "", "priority=True", "policy.other.replay_buffer.alpha", 1.2, 0.6),
    ("pendulum", "td3", "", "learn=dict(target_theta=0.5)", "policy.learn.target_theta", 0.75, 0.005),
    ("cartpole", "ppo", "", "collect=dict(n_episode=3)", "policy.collect.whole_episodes", True, False),
    ("cartpole", "ppg", "", "", "policy.learn.aux_freq", 8, 5),
    ("cartpole", "ppg_offpolicy", "", "", "policy.learn.grad_clip_type", None, "clip_norm"),
]


@pytest.mark.parametrize("row", MEANINGS, ids=lambda row: row[4])
def test_a_config_means_what_it_does_in_di_engine(row):
    *parts, key, meant, ours = row
    assert lookup(cfg := compiled(*parts), key) == lookup(compile_config(cfg), key) == meant
    assert lookup(compile_config({"policy": {"type": parts[1]}}), key) == ours


def test_a_file_that_counts_episodes_collects_whole_ones():
    path = written("cartpole", "ppo", "", "collect=dict(n_episode=3), learn=dict(epoch_per_collect=1)")
    seen = []
    rlpipe.train(path, steps=1, middleware=[lambda ctx: seen.append(ctx.trajectories.terminated)])
    assert (seen[0].sum(), seen[0][-1].item()) == (3, True)


def test_an_override_is_in_our_terms_and_a_bad_rate_is_refused_before_it_is_converted():
    changes = {"policy.learn.target_theta": 0.01, "policy.other.replay_buffer.alpha": 0.9}
    policy = compile_config(load_config(written("pendulum", "td3", "", "priority=True"), changes)).policy
    assert (policy.learn.target_theta, policy.other.replay_buffer.alpha) == (0.01, 0.9)
    with pytest.raises(UsageError, match="target_theta is 2"):
        compiled("pendulum", "td3", "", "learn=dict(target_theta=2)")


def test_sac_takes_a_retired_env_too():
    assert compiled("mujoco", "sac", "env_id='Hopper-v3'").env.env_id == "Hopper-v5"


def test_ddpg_drops_the_settings_of_noise_that_it_lacks_and_refuses_the_noise():
    assert compiled("pendulum", "ddpg", "", "learn=dict(noise=False, noise_sigma=0.1)").policy.model.num_critics == 1
    with pytest.raises(UsageError, match=r"set policy\.type to td3"):
        compiled("pendulum", "ddpg", "", "learn=dict(noise=True)")


def test_r2d2_counts_its_collection_in_sequences():
    keys = "burnin_step=3, learn_unroll_len=7, learn=dict(target_update_theta=0.01), "
    policy = compiled("cartpole", "r2d2", policy=keys + "collect=dict(n_sample=4, unroll_len=10, env_num=2)").policy
    assert (policy.learn.burn_in, policy.learn.sequence_length, policy.collect.n_sample) == (3, 7, 40)
    assert (policy.learn.target_theta, policy.learn.target_update_freq, policy.model.rnn) == (0.01, 1, "lstm")
