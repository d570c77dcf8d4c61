"""Config overrides for the tools that accept only keys under `env`."""

from collections.abc import Mapping
from typing import Any

from rlpipe.config.keys import review_keys
from rlpipe.config.loading import load_config
from rlpipe.config.schema import RunSettings
from rlpipe.utils.errors import UsageError

_FOR_TRAINING = ("collector_env_num", "n_evaluator_episode", "stop_value", "eval_env_id", "is_train")


def with_env_overrides(section: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` maps dotted keys to values. One that would have no effect is refused."""
    for key in overrides:
        if not key.startswith("env.") or key.removeprefix("env.") in _FOR_TRAINING:
            raise UsageError(f"{key} has no effect here; only the env can be changed, as with env.kwargs.size=9")
    findings = review_keys(dict(load_config({}, overrides)), RunSettings)
    if problems := findings.errors + [
        f"{key} is not a setting; env arguments go under env.kwargs" for key in findings.unused
    ]:
        raise UsageError("\n".join(problems))
    return dict(load_config({"env": section}, overrides)["env"])
