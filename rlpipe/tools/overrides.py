"""Config overrides for the tools that accept only keys under `env`."""

from collections.abc import Mapping
from typing import Any

from rlpipe.config.keys import review_keys
from rlpipe.config.loading import load_config
from rlpipe.config.schema import Config
from rlpipe.envs.settings import EnvSettings
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import Rule


def with_env_overrides(section: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `env` section with `overrides`, which maps dotted keys to values. One without effect is refused."""
    for key in overrides:
        if not key.startswith("env.") or EnvSettings.has_rule(key.removeprefix("env."), Rule.TRAINING_ONLY):
            raise UsageError(f"{key} has no effect here; only the env can be changed, as with env.kwargs.size=9")
    findings = review_keys(dict(load_config({}, overrides)), Config)
    unknown = [f"{key} is not a setting; env arguments go under env.kwargs" for key in findings.unused]
    if problems := findings.errors + unknown:
        raise UsageError("\n".join(problems))
    return dict(load_config({"env": section}, overrides)["env"])
