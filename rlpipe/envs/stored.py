"""Read the env description in a weights file."""

from typing import Any

from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.teams.description import TeamDescription


def description_from_json(data: dict[str, Any]) -> EnvDescription:
    """The inverse of `to_json`, for any kind of env."""
    kind = TeamDescription if "groups" in data else EnvDescription
    return kind.from_json(data)
