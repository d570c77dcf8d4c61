"""Load the opponents that a config or a caller names."""

from collections.abc import Sequence
from pathlib import Path

from rlpipe.config.stored_policy import read_policy
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.policy.functions import FunctionPolicy
from rlpipe.policy.players import FunctionPlayer, Player, PolicyPlayer, RandomPlayer
from rlpipe.utils.errors import UsageError


def read_opponents(names: Sequence[str], env: EnvDescription, samples: bool, trust: bool = False) -> list[Player]:
    """A player for each of `random`, `module:function` and a run's absolute path. `self` gives none.

    With `samples`, a run's policy samples its moves.
    """
    players = [_read(name, env, samples, trust) for name in names if name != "self"]
    short = [player.name for player in players]
    for number, player in enumerate(players, 1):
        if short.count(player.name) > 1:
            player.name += f"_{number}"
    return players


def _read(name: str, env: EnvDescription, samples: bool, trust: bool) -> Player:
    if name == "random":
        return RandomPlayer()
    if not Path(name).is_absolute():
        return FunctionPlayer(FunctionPolicy(name, "The opponent", clips=False))
    if not Path(name).exists():
        raise UsageError(f"There is no opponent {name}; give random, self, a run's folder, or module:function")
    policy, trained_in = read_policy(name, trust=trust)
    trained_in.check_same_spaces(env, f"The opponent {name}", env.name)
    return PolicyPlayer(policy, Path(name).name, samples)
