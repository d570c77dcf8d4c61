"""On resume, a change to any key of the schema takes effect or is refused by name."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import rlpipe
from rlpipe import UsageError
from rlpipe.config.schema import schema_for
from rlpipe.framework.session.trackers import Tracker
from rlpipe.policy.registry import algorithm
from rlpipe.utils.settings import declared_keys
from tests.framework.resuming import ALGORITHMS, GAME, LIMITED, SEQUENCES, config, outcome
from tests.recorded import random_play

BASES = {
    "dqn": {**ALGORITHMS["dqn"], "policy.learn.grad_clip_value": 0.1},
    "ppo": {**ALGORITHMS["ppo"], "policy.learn.epoch_per_collect": 2, "policy.learn.learning_rate": 0.05},
    "ppg": {**ALGORITHMS["ppg"]},
    "sac": {**ALGORITHMS["sac"]},
    "td3": {**ALGORITHMS["td3"]},
    **{name: ALGORITHMS[name] for name in ("impala", "bc", "cql", "iql", "c51", "iqn", "tqc", "mappo", "dagger")},
}
PRIORITY, FIXED_ALPHA = {"policy.priority": True}, {"policy.learn.auto_alpha": False}
RND = {"policy.rnd_exploration.weight": 0.5}
SHORT = {"env.kwargs.max_episode_steps": 20}
GOALS = {"env.env_id": "tests.goals:FourBits", "policy.nstep": 1}

# Another value for each key, perhaps with the settings without which it has no bearing.
REFUSED = {
    "seed": 1,
    "recipe": "off_policy",
    "env.env_id": "CartPole-v0",
    "env.channel_axis": "first",
    "env.frame_stack": 2,
    "env.obs_keys": ["image"],
    "env.mask_method": False,
    "env.info_keys": ({"cost": "sum"}, {"env.env_id": "tests.shop:Shop"}),
    "policy.type": "ppo",
    "policy.dataset": ("other.npz", {"policy.dataset": "data.npz"}),
    "policy.dataset_columns": ({"next_observations": "observations"}, {"policy.dataset": "data.npz"}),
    "policy.learn.optimizer": "sgd",
    "policy.learn.clone_weight": 1,
    "policy.reward_model": "tests.experts:Offset",
    "policy.learn.alpha": 0.05,
    "policy.other.replay_buffer.replay_buffer_size": 99,
    "policy.other.replay_buffer.value.replay_buffer_size": 99,
    "policy.model.obs_shape": 9,
    "policy.model.action_shape": 9,
    "policy.model.action_space": "continuous",
    "policy.model.activation": "elu",
    "policy.model.normalize_obs": False,
    "policy.model.dueling": False,
    "policy.model.mean_is_action": True,
    "policy.learn.scale_by_variance": False,
    "policy.model.state_dependent_std": True,
    "policy.model.share_networks": False,
    "policy.model.group_sizes": [5],
    "policy.model.state_shape": [9],
    **{f"policy.model.{key}": 3 for key in ("n_atom", "quantile_embedding_size", "num_critics")},
    **dict.fromkeys(
        ["policy.model.v_min", "policy.model.v_max"], (3, {"policy.model.v_min": 0, "policy.model.v_max": 9})
    ),
    "policy.rnd_exploration.hidden_size_list": ([4], RND),
    "policy.model.share_encoder": True,
    "policy.model.rnn": ("gru", {"policy.learn.sequence_length": 2}),
    "policy.model.rnn_size": (3, SEQUENCES),
    "policy.model.rnn_inputs": (["reward"], SEQUENCES),
    "policy.model.encoder": "tests.own:Features",
    "policy.model.encoder_kwargs": {"width": 3},
    "policy.model.encoder_hidden_size_list": [4],
    **dict.fromkeys(["policy.model.num_quantiles", "policy.model.log_std_init", "policy.model.value_scale"], 3),
    **{f"policy.model.{x}head_{y}": 3 for x in ("", "actor_", "critic_") for y in ("hidden_size", "layer_num")},
}
EFFECTIVE = {
    "max_env_step": 208,
    "policy.max_updates": 208,
    "async_mode": True,
    "baseline": "tests.tools.test_verdict:sell",
    "checkpoint.train_freq": 2,
    "checkpoint.keep": (1, {"checkpoint.train_freq": 2}),
    "metrics.every_steps": 16,
    "env.kwargs": {"max_episode_steps": 5},
    "env.wrappers": [{"TimeLimit": {"max_episode_steps": 5}}],
    "env.eval_env_id": ("tests.shop:Masked", {"env.env_id": "tests.shop:Shop", "policy.eval.evaluator.eval_freq": 2}),
    "env.collector_env_num": 4,
    "env.evaluator_env_num": (2, {"env.n_evaluator_episode": 4, "policy.eval.evaluator.eval_freq": 2}),
    "env.n_evaluator_episode": 3,
    "env.max_evaluator_steps": 2,
    "env.stop_value": 1,
    "policy.eval.evaluator.confirm_episodes": (3, {"env.stop_value": 11, "policy.eval.evaluator.eval_freq": 1}),
    "env.manager.type": "vector",
    "policy.reward_norm": False,
    "policy.precision": (
        "bf16",
        {"policy.model.encoder_hidden_size_list": [32, 32], "policy.model.head_hidden_size": 32},
    ),
    "policy.discount_factor": 0.5,
    "policy.nstep": 2,
    "policy.collect.whole_episodes": True,
    "policy.collect.n_episode": (1, {"policy.collect.whole_episodes": True, "policy.collect.n_episode": 2, **SHORT}),
    "policy.rnd_exploration.weight": 0.5,
    **{f"policy.rnd_exploration.{key}": (2, RND) for key in ("learning_rate", "batch_size", "update_per_collect")},
    "policy.reward_model_kwargs": ({"offset": 5}, {"policy.reward_model": "tests.experts:Offset"}),
    "policy.expert": "tests.experts:topple",
    "policy.constraints": ({"fuel": 100}, LIMITED),
    **{f"policy.lagrange.{gain}": (100, {**LIMITED, "policy.constraints": {"fuel": 5}}) for gain in ("kp", "ki")},
    "policy.lagrange.kd": (100, {**LIMITED, "policy.constraints": {"fuel": 20}}),  # so that the error is not clipped
    "checkpoint.best_by": ("-eval_return", {"policy.eval.evaluator.eval_freq": 1, "policy.learn.learning_rate": 0.1}),
    "games.competitive": (False, GAME),
    "games.opponents": ("random", GAME),
    "games.evaluate_against": ("self", GAME),
    "games.pool_share": (0, GAME),
    "games.pool_size": (1, GAME),
    "games.pool_every": (1000, GAME),
    "policy.priority": True,
    "policy.her": (True, GOALS),
    "policy.other.hindsight.strategy": ("final", {**GOALS, "policy.her": True}),
    "policy.other.hindsight.ratio": (0.2, {**GOALS, "policy.her": True}),
    "policy.random_collect_size": 128,
    "policy.recompute_adv": False,
    "policy.eval.evaluator.eval_freq": 2,
    "policy.eval.evaluator.eval_every_steps": 32,
    "policy.collect.n_sample": 8,
    "policy.collect.discount_factor": 0.5,
    "policy.collect.gae_lambda": 0.5,
    "policy.collect.noise_sigma": 0.5,
    "policy.other.eps.type": "exp",
    "policy.other.eps.start": 0.1,
    "policy.other.eps.end": 0.9,
    "policy.other.eps.decay": 10,
    "policy.other.replay_buffer.max_use": 1,
    "policy.other.replay_buffer.alpha": (0.1, PRIORITY),
    "policy.other.replay_buffer.beta": (0.9, PRIORITY),
    "policy.other.replay_buffer.anneal_step": (5, PRIORITY),
    "policy.other.replay_buffer.policy.replay_buffer_size": 48,
    "policy.other.replay_buffer.policy.max_use": (None, {"policy.learn.update_per_collect": 9}),
    "policy.other.replay_buffer.value.max_use": 1,
    **{
        f"policy.learn.{key}": value
        for key, value in {
            **dict.fromkeys(["learning_rate", "learning_rate_q", "learning_rate_policy", "learning_rate_alpha"], 0.02),
            **dict.fromkeys(["adam_eps", "weight_decay", "value_weight", "entropy_weight", "aux_bc_weight"], 0.3),
            **dict.fromkeys(
                ["grad_clip_value", "clip_ratio", "target_kl", "kl_guard", "noise_sigma", "noise_clip"], 1e-6
            ),
            **dict.fromkeys(["update_per_collect", "epoch_per_collect", "target_update_freq", "batch_size"], 4),
            **dict.fromkeys(["aux_freq", "aux_train_epoch", "actor_update_freq", "target_entropy"], 2),
            **dict.fromkeys(["value_norm", "auto_alpha"], False),
            "alpha": (0.05, FIXED_ALPHA),
            **dict.fromkeys(["min_q_weight", "num_actions", "beta"], 5),
            **dict.fromkeys(["bc_weight", "penalty_temperature"], 0.5),
            "bounded_penalty": False,
            "expectile": 0.9,
            "top_quantiles_to_drop": 0,
            "adv_norm": False,
            "double": (False, {"policy.learn.learning_rate": 0.1}),
            "ignore_done": True,
            "loss": "huber",
            **dict.fromkeys(["target_theta", "rho_clip_ratio", "c_clip_ratio"], 0.5),
            "grad_clip_type": "clip_value",
            "lr_schedule": "cosine",
            "clip_schedule": ("linear", {"policy.learn.clip_ratio": 1e-3}),
            "lr_warmup": 100,
            "lr_target_kl": (1e3, {"policy.learn.lr_schedule": "kl", "policy.learn.lr_target_kl": 1e-9}),
            "optimizer_kwargs": {"betas": [0.5, 0.5]},
            "param_groups": [{"params": "encoder", "learning_rate": 0.1}],
            "critic_warmup": 1000,
            "burn_in": (0, SEQUENCES),
            "sequence_length": (4, {"policy.model.rnn": "gru", "policy.learn.sequence_length": 2}),
        }.items()
    },
}
# These hold no state and are read anew by each process. They change no result, or none on these envs and pipelines.
WITHOUT_BEARING = {
    "exp_name": "other",
    "rank_timeout": 5,
    "nodes_may_differ": ["env.kwargs"],
    "trackers": ["tests.framework.session.test_every_key:Silent"],
    "snapshot.enabled": False,
    "snapshot.every_seconds": 0,
    "policy.cuda": (True, {"policy.device": "cpu"}),
    "policy.device": "cpu",
    "policy.num_threads": 1,
    "policy.tape": False,
    "policy.compile": False,
    "policy.storage": "host",
    "policy.init_from": "elsewhere",
    "policy.dataset_layout": "d4rl",
    "policy.collect.batches_ahead": 5,
    "env.is_train": True,
    "env.allow_running_statistics": True,
    "env.noop_max": (3, {"policy.eval.evaluator.eval_freq": 0}),
    "env.auto_fire": (True, {"policy.eval.evaluator.eval_freq": 0}),
    "env.manager.workers": 1,
    "env.manager.step_timeout": 30,
    "env.manager.reset_timeout": 30,
    "env.manager.max_restarts": (1, {"env.manager.type": "subprocess", "env.manager.workers": 1}),
}


class Silent(Tracker):
    """A tracker that keeps nothing."""


def keys_by_algorithm():
    """Each key, under the first algorithm that has it."""
    found = {}
    for algo in BASES:
        found |= {key: algo for key in declared_keys(schema_for(algorithm(algo).Settings)) if key not in found}
    return found


def test_every_key_has_a_case():
    assert keys_by_algorithm().keys() == {*REFUSED, *EFFECTIVE, *WITHOUT_BEARING}


def budget_key(run):
    return "max_env_step" if run.summary["env_step"] else "policy.max_updates"


def begun(key, case):
    """A run that has made 96 steps, and the new value."""
    value, needs = case if isinstance(case, tuple) else (case, {})
    algo = "ppo" if "kl" in key else keys_by_algorithm()[key]
    cfg = config(BASES[algo], needs, {"max_env_step": 96, "snapshot.every_seconds": None})
    return rlpipe.train(cfg, out="run"), value


@pytest.mark.slow
@pytest.mark.parametrize("key", REFUSED)
def test_a_change_is_refused_by_name(key):
    run, value = begun(key, REFUSED[key])
    before = outcome("run")
    np.savez("other.npz", **random_play("CartPole-v1", limit=5))
    name = "dataset" if "dataset" in key else key.rpartition(".")[2] if "replay" in key else key
    with pytest.raises(UsageError, match=name):
        rlpipe.resume(run, overrides={budget_key(run): 192, key: value})
    assert outcome("run") == before


def resumed_with_and_without(key, case):
    """The outcomes of going on with the change and without it, less the headers, which hold the settings."""
    run, value = begun(key, case)
    budget = budget_key(run)
    rlpipe.resume(shutil.copytree("run", Path("same")), overrides={budget: 192})
    rlpipe.resume(run, overrides={budget: 192, key: value})
    changed, same = outcome("run"), outcome("same")
    for each in (changed, same):
        each["weights"] = {name: tensors for name, (tensors, header) in each["weights"].items()}
    return changed, same


@pytest.mark.exhaustive_after_first
@pytest.mark.slow
@pytest.mark.parametrize("key", EFFECTIVE)
def test_a_change_takes_effect(key):
    changed, same = resumed_with_and_without(key, EFFECTIVE[key])
    assert changed != same


@pytest.mark.exhaustive_after_first
@pytest.mark.slow
@pytest.mark.parametrize("key", WITHOUT_BEARING)
def test_a_change_without_bearing_is_accepted_and_changes_no_result(key):
    changed, same = resumed_with_and_without(key, WITHOUT_BEARING[key])
    assert changed == same
