"""Fit a config to a game."""

import logging
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from rlpipe.config.schema import Config
from rlpipe.envs.factory import make_manager
from rlpipe.envs.sides import is_competitive
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import in_order
from rlpipe.utils.dotted import has, lookup
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

_SMALL_BOARD = 256  # numbers, up to which a board needs no convolutions
_SINGLE_AGENT_KEYS = "dataset", "expert", "reward_model", "her", "constraints", "collect.whole_episodes"


def fit_to_game(cfg: Config, given: Mapping[str, Any], env: EnvDescription) -> None:
    """Fill in the keys that `given` leaves out, and that depend on whether `env` is a game."""
    games = cfg.games
    if not env.multi_agent:
        if games.opponents or games.evaluate_against or games.competitive is True:
            raise UsageError(f"{env.name} has one agent, and so no opponents; remove the section games")
        return
    if games.competitive == "auto":
        games.competitive = _has_rivals(cfg, env)
    defaults: dict[str, Any] = {}
    if games.competitive:
        defaults |= {"games.opponents": ["self"], "games.evaluate_against": ["random"]}
        defaults |= {"env.n_evaluator_episode": 100, "env.evaluator_env_num": 16}
    if env.turn_based:
        _refuse_single_agent_keys(cfg, env)
        defaults = {"games.opponents": ["self"], "games.evaluate_against": ["self"], **defaults}
        defaults["env.collector_env_num"] = 16
        boards = [part for part in in_order(env.observations.zeros(1)) if part.ndim == 4]
        if boards and cfg.policy.model.encoder is None and sum(each.size for each in boards) <= _SMALL_BOARD:
            defaults["env.channel_axis"] = "none"
    for key, value in defaults.items():
        section, _, name = key.partition(".")
        if not has(given, key) or lookup(given, key) is None:
            cfg[section][name] = value
    env.set_channel_axis(cfg.env.channel_axis)


def _has_rivals(cfg: Config, env: EnvDescription) -> bool:
    names_opponents = bool({*(cfg.games.opponents or ()), *(cfg.games.evaluate_against or ())} - {"self"})
    is_likely = env.turn_based or names_opponents
    with closing(make_manager(cfg.env, 1)) as envs:
        found = is_competitive(envs, is_likely)
    if found is None:
        how = "compete" if is_likely else "cooperate"
        log.warning(
            "Random play in %s had no reward, so its players are taken to %s; set games.competitive", env.name, how
        )
        return is_likely
    how = "compete" if found else "cooperate"
    log.info("By their returns, the players of %s %s; games.competitive overrides this", env.name, how)
    return found


def _refuse_single_agent_keys(cfg: Config, env: EnvDescription) -> None:
    used = [key for key in _SINGLE_AGENT_KEYS if lookup(cfg.policy, key)]
    if "reward" in (cfg.policy.model.get("rnn_inputs") or ()):
        used.append("model.rnn_inputs with reward")
    if used:
        raise UsageError(f"policy.{used[0]} is for a single agent, but {env.name} is a turn-based game; remove it")
