"""Convert what earlier releases stored to the present format, as it is read. No other module knows an older layout.

Releases 0.1 and 0.2 both wrote format 1, so each file's release is told by a key that 0.2 always wrote. A file of 0.1
is first brought to the layout of 0.2, and then to format 2. Files are converted one by one, since a resumed run has
files of several releases. Every function changes its argument in place.

To change what is stored: raise `FORMAT`, add a step for each kind of file that changes, and store runs of the last
release under `tests/run/`. A config's steps must leave a converted config as it is: `config.yaml` has the format that
`origin.json` gives, and a resume that is killed between writing the two leaves a new config beside an old number.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from torch import Tensor

from rlpipe.envs.atari import is_atari, is_plain_atari_id
from rlpipe.envs.settings import EnvSettings
from rlpipe.run.folder import Run
from rlpipe.run.tensorfile import FORMAT, read_tensors
from rlpipe.utils.dotted import assign, has, lookup, take
from rlpipe.utils.errors import UsageError
from rlpipe.utils.plain import flattened

Tree = dict[str, Any]

OLDEST_FORMAT = 1


def upgrade_config(config: Tree, version: int) -> None:
    """Convert a run's config. Each key that is newer than the run gets the value that does what the run did."""
    if version == 1 and not _is_converted(config):
        if not has(config, "env.channel_axis"):
            _config_from_0_1(config)
        _config_from_format_1(config)


def upgrade_copied_config(config: Tree) -> None:
    """Convert a config from outside a run folder, if 0.2 wrote it: a copy of a run's, or `rlpipe config`'s output."""
    if has(config, "env.compat_0_1"):
        added = {key: take(config, key) for key in _NEW_TOP_LEVEL_KEYS}  # which the user may have added since
        _config_from_format_1(config)
        config.update(added, games=added["games"] or config["games"])


def upgrade_origin(origin: Tree, run: Run) -> None:
    """Convert the content of `origin.json`."""
    if origin["format"] == 1:
        if "config" not in origin:
            _origin_from_0_1(origin, run)
        _origin_from_format_1(origin)
    origin["format"] = FORMAT


def upgrade_weights(weights: Tree, header: Tree) -> None:
    """Convert the tensors and the header of a weights file."""
    if header["format"] == 1:
        if "code" not in header:
            _header_from_0_1(header)
        _weights_from_format_1(weights, header)
    header["format"] = FORMAT


def upgrade_encoded_snapshot(tree: Any, version: int) -> None:
    """Convert the types in one rank's state, as `arrays.split` encoded it, so that `arrays.join` can build them."""
    if version == 1:
        _episodes_from_format_1(tree)


def upgrade_snapshot(state: Tree, version: int, run: Run) -> None:
    """Convert one rank's state."""
    if version == 1:
        if "ends" not in state["run"]:
            _snapshot_from_0_1(state, run)
        _snapshot_from_format_1(state)


# From format 1, as 0.2 wrote it, to format 2.


_NEW_TOP_LEVEL_KEYS = ("recipe", "baseline", "games")
_NO_GAME: Tree = {
    "competitive": False,
    "opponents": None,
    "evaluate_against": None,
    "pool_share": 0.2,
    "pool_size": 10,
    "pool_every": 10_000,
}
_RENAMED_IN_CAPTURES = {
    "Policy.__explore": "Policy._explore_no_grad",
    "Policy.__greedy": "Policy._greedy_no_grad",
    "MAPPOPolicy.loss": "MAPPOPolicy.guarded_loss",
}
_MAPPO_IN_0_2: Tree = {
    "policy.learn.value_norm": False,
    "policy.learn.clip_schedule": "constant",
    "policy.learn.target_kl": None,
    "policy.learn.kl_guard": None,
}
"""PPO's keys that MAPPO and IPPO lacked. These are set to what they did, whatever a config says."""
_CQL_IN_0_2: Tree = {
    "policy.learn.penalty_temperature": 1.0,
    "policy.learn.bounded_penalty": False,
    "policy.learn.bc_weight": 0.0,
}
_SEQUENCES: Tree = {"policy.learn.sequence_length": 16, "policy.learn.burn_in": 4}
_NO_WARM_UP: Tree = {"policy.learn.critic_warmup": 0}
_NO_CLONE: Tree = _NO_WARM_UP | {"policy.learn.clone_weight": 0.0}
_NO_LIMITS: Tree = {"policy.constraints": {}, "policy.lagrange": {"kp": 0.5, "ki": 1.0, "kd": 0.5}}
_NEW_POLICY_KEYS: dict[str, Tree] = {
    "ppo": _NO_WARM_UP | _NO_LIMITS,
    "dqn": _SEQUENCES | _NO_CLONE,
    **dict.fromkeys(["sac", "discrete_sac"], _SEQUENCES | _NO_CLONE | _NO_LIMITS),
    **dict.fromkeys(["td3", "bc"], _SEQUENCES),
    **{name: {"policy.learn.sequence_length": 16} for name in ("impala", "ippo", "mappo")},
}
"""By algorithm. With these values they have no effect."""


def _is_converted(config: Tree) -> bool:
    return has(config, "env.allow_running_statistics") and not has(config, "env.compat_0_1")


def _config_from_format_1(config: Tree) -> None:
    for key in _NEW_TOP_LEVEL_KEYS:
        if config.get(key) is not None:  # a section of the user's own, under a name that is now ours
            config[f"own_{key}"] = config[key]
        config[key] = None
    config["games"] = dict(_NO_GAME)
    if take(config, "env.compat_0_1"):
        _keep_envs_of_0_1(config)
        take(config, "policy.load_path")  # which was ignored, and now means `init_from`
    _add(config, {"env.allow_running_statistics": "NormalizeReward" in str(lookup(config, "env.wrappers"))})
    _add(config, {"nodes_may_differ": []})
    if lookup(config, "env.frame_stack") and not _names_atari(config):  # it was ignored with a script's envs or no env
        assign(config, "env.frame_stack", None)
    _add(config, {"checkpoint.best_by": None, "policy.reward_model": None, "policy.reward_model_kwargs": {}})
    _add(config, copy.deepcopy(_NEW_POLICY_KEYS.get(str(lookup(config, "policy.type")), {})))
    _policy_from_format_1(config)


def _keep_envs_of_0_1(config: Tree) -> None:
    """Say with today's keys what `env.compat_0_1` said, apart from its 32-bit seeds."""
    _replace(config, {"env.mask_method": False, "env.allow_running_statistics": True})
    for key in ("env.env_id", "env.eval_env_id"):
        env_id = lookup(config, key)
        if isinstance(env_id, str) and is_plain_atari_id(env_id):  # it was ale-py's own env, with no preprocessing
            assign(config, key, f"ale_py.env:{env_id}")
    if _names_atari(config):
        take(config, "env.kwargs.max_episode_steps")  # which was ignored


def _names_atari(config: Tree) -> bool:
    return is_atari(EnvSettings.parse({"env_id": lookup(config, "env.env_id")}, "env"))


def _policy_from_format_1(config: Tree) -> None:
    """Convert the `policy` section of a config or a header. Algorithms are told by their keys, not by name."""
    _add(config, {"policy.eval.evaluator.confirm_episodes": 0})
    if has(config, "policy.model.share_networks") and has(config, "policy.learn.adv_norm"):  # MAPPO and IPPO
        _replace(config, _MAPPO_IN_0_2)
    if all(has(config, f"policy.{key}") for key in ("learn.expectile", "learn.beta", "model.actor_head_layer_num")):
        _add(config, {"policy.model.state_dependent_std": True})  # IQL
    if has(config, "policy.max_updates"):
        _offline_from_format_1(config)
    if has(config, "policy.dataset"):
        layout = "d4rl" if lookup(config, "policy.dataset") else "auto"
        _add(config, {"policy.dataset_columns": {}, "policy.dataset_layout": layout})


def _offline_from_format_1(config: Tree) -> None:
    learn = set(lookup(config, "policy.learn") or ())
    is_cql = learn >= {"min_q_weight", "num_actions", "auto_alpha"}
    if is_cql:
        _add(config, _CQL_IN_0_2)
    if is_cql or learn >= {"expectile", "beta"} or learn >= {"alpha", "actor_update_freq"}:  # or IQL, or TD3+BC
        _add(config, {"policy.learn.scale_by_variance": False})


def _origin_from_format_1(origin: Tree) -> None:
    origin["earlier_runs"] = []
    call = origin.pop("recipe")
    origin["train"] = None if call is None else {"needs": [], **call}
    if origin["config"]:
        _config_from_format_1(origin["config"])


def _weights_from_format_1(weights: Tree, header: Tree) -> None:
    _task_from_format_1(header.get("task"))
    _policy_from_format_1(header)
    _normalizers_from_format_1(weights)
    header["reward_unit"] = None
    if env := header["env"]:
        if "groups" in env:
            env["masked_agents"] = []
        descriptions = [group["env"] for group in env["groups"]] if "groups" in env else [env]
        for description in descriptions:
            _add(description, {"mask_from_method": False, "is_inferred": False, "unscaled_space": None})
            _add(description, {"frame_stack": 1})


def _task_from_format_1(task: Tree | None) -> None:
    """A task leaves out the keys that are fixed for a run, as `env.frame_stack` now is."""
    if task:
        task.pop("unnamed_env", None)
        task.pop("env.frame_stack", None)


def _snapshot_from_format_1(state: Tree) -> None:
    state["run"].setdefault("task", None)  # only rank 0 has one
    state["attributes"] = {}
    _task_from_format_1(state["run"]["task"])
    solved_at = state["run"].pop("solved_at")
    state["run"] |= {"solved": solved_at is not None, "stop_value": solved_at}
    for by_name in (state["parts"], state["stage_seconds"]):
        if "waiting for the collector" in by_name:
            by_name["Overlap"] = by_name.pop("waiting for the collector")
    for part in _nested_dicts(state["parts"]):
        if part.keys() == {"kl_factor", "captures"}:  # the compute backend of a policy, or of its acting copy
            # A digest sums the numbers that the old code read. A different one would count as a change of settings.
            part["captures"] = {_capture_name(name): each | {"digest": None} for name, each in part["captures"].items()}
        if part.keys() >= {"model", "reward_scale"}:  # a policy
            _reward_scale_from_format_1(part["reward_scale"])
            part["observation_statistics"] = {"rows_seen": 1, "waiting": [], "is_provisional": False, "fixed": []}
        _normalizers_from_format_1(part)
        if part.keys() >= {"noise", "obs", "streams"}:  # a collector
            part["late_rewards"] = {"pays_late": False, "open": {}, "due": []}
        if part.keys() >= {"envs", "manager"} and isinstance(part["envs"], list):  # an env manager
            for history in part["envs"]:
                if isinstance(history, dict):
                    history["trace"] = None


def _normalizers_from_format_1(tensors: Tree) -> None:
    """Give each observation normaliser in a module's state the shift and the scale that it computed as it ran."""
    for name in [key.removesuffix("count") for key in tensors if f".{key}".endswith(".count")]:
        count, mean, var = (tensors.get(name + each) for each in ("count", "mean", "var"))
        statistics = [each for each in (count, mean, var) if isinstance(each, Tensor) and each.dtype is torch.float64]
        if len(statistics) == 3 and statistics[0].ndim and statistics[0].shape == statistics[1].shape:
            _, mean, var = statistics
            is_pixels = var.ndim == 3 and name.endswith(".1.")  # where the bundled encoders have that layer
            floor = 0.02**2 if is_pixels else 1e-8
            tensors |= {f"{name}shift": mean.float(), f"{name}scale": (var + floor).rsqrt().float()}


def _reward_scale_from_format_1(scale: Tree) -> None:
    moments = scale.pop("moments")
    count, mean, var = (float(moments[name]) for name in ("count", "mean", "var"))
    scale["powers"] = [count, count * mean, count * (var + mean**2)]
    scale |= {"peak": math.sqrt(var) if count else 0.0, "is_fixed": False, "learned_unit": torch.zeros(())}


def _capture_name(name: str) -> str:
    """The present name of a captured function. An update's has the form `STEP on LOSS`."""
    step, on, function = name.rpartition(" on ")
    return step + on + _RENAMED_IN_CAPTURES.get(function, function)


def _episodes_from_format_1(tree: Any) -> None:
    """An episode was an `Episode` of two fields, or an `EpisodeWithInfo` of three."""
    if isinstance(tree, list):
        for item in tree:
            _episodes_from_format_1(item)
    elif isinstance(tree, dict):  # its one key is the name of a type
        if "Episode" in tree:
            tree["Episode"].append({"dict": []})
        elif "EpisodeWithInfo" in tree:
            tree["Episode"] = tree.pop("EpisodeWithInfo")
        else:
            _episodes_from_format_1(list(tree.values()))


# From the layout of 0.1 to that of 0.2.

_IGNORED_BY_0_1: Tree = {
    "async_mode": False,
    "trackers": [],
    "env.channel_axis": "shorter",
    "env.compat_0_1": True,
}
"""0.1 stored unknown keys without using them. These are set to what it did, whatever its config says."""
_ADDED_IN_0_2: Tree = {"env.eval_env_id": None, "env.info_keys": {}, "env.obs_keys": None, "env.mask_method": True}

_POLICY_IGNORED_BY_0_1: Tree = {
    "policy.device": None,
    "policy.precision": "fp32",
    "policy.storage": "host",
    "policy.learn.optimizer": "adam",
    "policy.collect.whole_episodes": False,
    "policy.rnd_exploration.weight": 0.0,
}
_POLICY_ADDED_IN_0_2: Tree = {
    "policy.init_from": None,
    "policy.learn.lr_warmup": 0,
    "policy.learn.lr_target_kl": 0.01,
    "policy.learn.optimizer_kwargs": {},
    "policy.learn.param_groups": [],
    "policy.eval.evaluator.eval_every_steps": None,
    "policy.rnd_exploration.learning_rate": 0.001,
    "policy.rnd_exploration.batch_size": 256,
    "policy.rnd_exploration.update_per_collect": 1,
    "policy.rnd_exploration.hidden_size_list": [64, 64],
}

_TASK_KEYS_IN_0_2 = ("kwargs", "wrappers", "frame_stack", "noop_max", "auto_fire", "max_evaluator_steps")


def _config_from_0_1(config: Tree) -> None:
    _replace(config, _IGNORED_BY_0_1)
    _add(config, _ADDED_IN_0_2)
    _policy_from_0_1(config)


def _policy_from_0_1(config: Tree) -> None:
    """Convert the `policy` section of a config or a header. Algorithms are told by their keys, not by name."""
    _replace(config, _POLICY_IGNORED_BY_0_1)
    _add(config, _POLICY_ADDED_IN_0_2)
    if has(config, "policy.learn.clip_schedule"):  # PPO
        _add(config, {"policy.learn.kl_guard": None})
    if has(config, "policy.nstep"):  # DQN, SAC and TD3
        _replace(config, {"policy.dataset": None, "policy.her": False})
        _add(config, {"policy.other.hindsight.strategy": "future", "policy.other.hindsight.ratio": 0.8})


def _origin_from_0_1(origin: Tree, run: Run) -> None:
    """0.1 kept no second copy of the config. `config.yaml` may have been edited, so the weights' header corrects it."""
    _add(origin, {"recipe": None, "command": [], "folder": ".", "code": None})
    origin["config"] = config = _config_as_of_0_2(run)
    if config and origin["recipe"] and not origin["recipe"]["custom_model"]:  # so the config alone decided the header
        with suppress(UsageError):
            _undo_edits(config, read_tensors(run.weights_path("last"))[1])


def _config_as_of_0_2(run: Run) -> Tree:
    """The run's `config.yaml`, or nothing if the run was killed before it had written one."""
    if not run.has_config:
        return {}
    try:
        config: Tree = dict(YAML(typ="safe", pure=True).load(run.config_path))
    except (YAMLError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot read {run.config_path}: {error}") from None
    if not has(config, "env.channel_axis"):
        _config_from_0_1(config)
    return config


def _undo_edits(config: Tree, header: Tree) -> None:
    if "code" not in header:
        _header_from_0_1(header)
    trained_with = flattened({"policy": header["policy"]})
    _replace(config, {key: value for key, value in trained_with.items() if has(config, key)})
    trained_on = header["env"]["env_id"]
    named = str(lookup(config, "env.env_id")).rpartition(":")[2]
    if trained_on and named not in (trained_on, trained_on.rpartition("-v")[0]):
        assign(config, "env.env_id", trained_on)


def _header_from_0_1(header: Tree) -> None:
    header["code"] = None
    _policy_from_0_1(header)
    if header["env"]:
        header["env"]["channel_axis"] = "shorter"
    if "eval_return" in header:
        header["task"] = None  # not recorded, so a resume evaluates these weights again


def _snapshot_from_0_1(state: Tree, run: Run) -> None:
    config = _config_as_of_0_2(run)
    upgrade_config(config, OLDEST_FORMAT)  # the task is compared with that of the converted config
    state["run"] |= {"ends": False, "task": _task_in_0_2(config)}
    for part in _nested_dicts(state["parts"]):
        _part_from_0_1(part)


def _task_in_0_2(config: Tree) -> Tree:
    """The settings that decided what an evaluation measured, as 0.2 stored them."""
    env = flattened({name: lookup(config, f"env.{name}") for name in _TASK_KEYS_IN_0_2}, "env.")
    task = {key: value for key, value in env.items() if value is not None}
    return task | {"evaluated": lookup(config, "policy.eval.evaluator.eval_freq") != 0}


def _part_from_0_1(part: Tree) -> None:
    """Convert one `state_dict`. It is told by its keys, since a user's subclass or holder has a name of its own."""
    keys = set(part)
    if keys == {"parts", "value_batches"}:  # PPG
        part["(data)"] = {"value_batches": {"value": part.pop("value_batches")}}
        part.update(part.pop("parts"))
        _part_from_0_1(part)
    elif keys >= {"model", "reward_scale"}:  # a policy
        part |= {"compute_backend": {"kl_factor": 1.0, "captures": {}}, "live_settings": {}}
    elif keys == {"steps", "mean", "square"}:  # an update step
        part |= {"optimizer": "adam", "requires_grad": {}, "counts": dict.fromkeys(part["mean"], part["steps"])}
    elif keys == {"last"}:  # the evaluator
        part |= {"closed_at": None, "counter": "train_iter", "scored_at": part["last"]}
    elif keys >= {"noise", "obs", "streams", "envs"}:  # a collector
        part["manager"] = None
    elif keys == {"ledger", "batches", "evaluations"}:  # the learner's side of ContextExchanger
        part["envs"] = None
    elif keys == {"rng", "middleware"}:  # a view of the replay buffer
        part["kinds"] = [_buffer_middleware_class(each) for each in part["middleware"]]
        for each in part["middleware"]:
            if each.keys() == {"values", "highest", "batches"}:
                each["alpha"] = None


def _buffer_middleware_class(state: Tree) -> str:
    """The class of the middleware that saved `state`, or for a user's own the base class of all."""
    if state.keys() == {"values", "highest", "batches"}:
        return "PriorityReplay"
    if state.keys() == {"uses", "first_unspent"}:
        return "_UseLimit"
    return "object" if state else "_Range"


def _nested_dicts(tree: Tree) -> Iterator[Tree]:
    """Each dict among the values of `tree`, and then those in it, which the caller may have changed meanwhile."""
    for value in tree.values():
        if isinstance(value, dict):
            yield value
            yield from _nested_dicts(value)


def _add(tree: Tree, values: Mapping[str, Any]) -> None:
    """Set those of the dotted keys that `tree` lacks."""
    _replace(tree, {key: value for key, value in values.items() if not has(tree, key)})


def _replace(tree: Tree, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        assign(tree, key, copy.deepcopy(value))
