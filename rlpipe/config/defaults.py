"""Fill in the defaults that depend on the env and the budget."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rlpipe.config.schema import Config, budget_of
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.run.weights import is_clone, load_weights, weights_file
from rlpipe.utils.defaults import Problem, conditional_defaults
from rlpipe.utils.dotted import has, lookup
from rlpipe.utils.errors import UsageError


def fill_defaults(cfg: Config, given: Mapping[str, Any], env: EnvDescription | None) -> None:
    """Give each key of `cfg.policy` that `given` leaves out the default that suits the problem."""
    model = cfg.policy.model
    if env is None:  # a script makes its own envs, so only the config describes them
        is_discrete = model.get("action_space") in (None, "discrete", "multi_discrete")
    else:
        is_discrete = env.actions.kind in ("discrete", "multi_discrete")
    has_vectors = model.encoder is None and model.obs_shape is not None and not any(model.image_parts())
    is_recurrent, is_game = bool(model.get("rnn")), cfg.games.competitive is True
    problem = Problem(has_vectors, is_discrete, is_recurrent, _starts_from_a_clone(cfg), is_game, budget_of(cfg))
    for key, default in conditional_defaults(type(cfg.policy)):
        if default.applies(problem) and not has(given, f"policy.{key}"):
            section, _, name = f"policy.{key}".rpartition(".")
            lookup(cfg, section)[name] = default.value_for(problem)


def _starts_from_a_clone(cfg: Config) -> bool:
    with suppress(UsageError):  # the session refuses such a source, unless it resumes and needs none
        return cfg.policy.init_from is not None and is_clone(load_weights(weights_file(cfg.policy.init_from))[1])
    return False
