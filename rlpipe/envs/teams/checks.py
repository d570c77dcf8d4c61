"""Check that an env keeps to PettingZoo's parallel API."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlpipe.envs.teams.description import Agent, ByAgent, TeamDescription
from rlpipe.utils.errors import UsageError

_STEP = "observations", "rewards", "terminations", "truncations", "infos"
_FIVE_DICTS = (dict,) * len(_STEP)


def title_of(env: Any) -> str:
    return str(getattr(env, "metadata", {}).get("name") or type(getattr(env, "unwrapped", env)).__name__)


def possible_agents(env: Any, title: str) -> list[Agent]:
    agents = list(getattr(env, "possible_agents", ()))
    if not agents or not all(isinstance(x, str | int | np.integer) for x in agents) or len(set(agents)) < len(agents):
        raise UsageError(f"{title} needs possible_agents, a list with each agent's name or number once")
    for name in ("observation_space", "action_space"):
        if not callable(getattr(env, name, None)):
            raise UsageError(f"{title} needs a method {name}(agent), which returns that agent's space")
    return [x if isinstance(x, str) else int(x) for x in agents]


def reset_with_seed(env: Any, title: str, seed: int) -> Any:
    try:
        return env.reset(seed=seed)
    except TypeError as error:
        if "keyword argument" not in str(error):
            raise
        raise UsageError(f"{title} needs a method reset(self, seed=None, options=None): {error}") from error


def checked_reset(env: Any, title: str, seed: int) -> tuple[ByAgent, ByAgent]:
    result = reset_with_seed(env, title, seed)
    if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(each, Mapping) for each in result)):
        raise UsageError(f"The reset of {title} must return observations and infos, by agent, not {result!r:.80}")
    if not hasattr(env, "agents"):
        raise UsageError(f"{title} has no attribute agents; set it in reset() and step() to those that are to act")
    return result


def checked_step(env: Any, actions: ByAgent, team: TeamDescription) -> Sequence[ByAgent]:
    result: Sequence[ByAgent] = env.step(actions)
    if type(result) is not tuple or tuple(map(type, result)) != _FIVE_DICTS:
        if not isinstance(result, tuple | list) or len(result) != len(_STEP):
            raise UsageError(f"The step of {team.name} must return five dicts by agent: {', '.join(_STEP)}")
        for name, part in zip(_STEP, result, strict=True):
            if not isinstance(part, Mapping):
                raise UsageError(f"The step of {team.name} must return {name} as a dict by agent, not {part!r:.60}")
    agents = team.indices.keys()
    for index in (1, 2, 3):
        if not result[index].keys() <= agents:
            if not agents >= set(env.agents):
                raise stranger_error(env, team)
            raise UsageError(
                f"The {_STEP[index]} of {team.name} have the key {min(result[index].keys() - agents, key=str)!r}, "
                f"which is not among its possible_agents, {team.agents}; give each agent its own entry, and no other"
            )
    return result


def stranger_error(env: Any, team: TeamDescription) -> UsageError:
    return UsageError(
        f"{team.name} has the agent {min(set(env.agents) - team.indices.keys(), key=str)!r}, which is not among its "
        f"possible_agents, {team.agents}; list there every agent that may ever join"
    )
