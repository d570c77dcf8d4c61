"""The players and the spaces of a turn-based game."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rlpipe.envs.spaces.actions import ActionCodec
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import ChannelAxis, ObservationCodec
from rlpipe.envs.spaces.records import Array, Space, record_type
from rlpipe.envs.teams.description import Agent, AgentGroup, Endings, TeamDescription


class GameDescription(TeamDescription):
    """Describes a turn-based game. Its records are a team's, in which only the player to move `goes_on`.

    Encoded, a player's row is like that of a single-agent env with the spaces of `seat`. So any algorithm can play,
    and a weights file describes just that seat.
    """

    turn_based = True

    def __init__(self, title: str, agents: list[Agent], seat: EnvDescription) -> None:
        super().__init__(title, [AgentGroup(agents, seat)], None)
        self.seat = seat
        self.observation_space, self.action_space = seat.observation_space, seat.action_space

    def __reduce__(self) -> tuple[Any, ...]:
        return GameDescription, (self.title, self.agents, self.seat), {"running_statistics": self.running_statistics}

    def variant(self, obs_keys: Sequence[str] | None, channel_axis: ChannelAxis, state: bool) -> EnvDescription:
        return GameDescription(self.title, self.agents, self.seat.variant(obs_keys, channel_axis, False))

    @cached_property
    def observations(self) -> ObservationCodec:
        return self.seat.observations

    @cached_property
    def actions(self) -> Any:
        return _Moves(self.action_space, self.streams)

    def blank_record(self, acted: Sequence[Agent], ended: Endings, goes_on: Iterable[Agent]) -> Array:
        """A player that waits for its turn has not ended. At a reset, when none has acted, all count as truncated."""
        record = super().blank_record(acted, ended, goes_on)
        if acted:
            record["truncated"] = [agent in ended and ended[agent][1] for agent in self.agents]
        return record

    def unpack_action(self, record: Any) -> Any:
        return record

    def encode(self, rows: Any, like: Callable[[Any], Any] = np.asarray) -> Any:
        encoded = self.seat.encode(rows["0"].reshape(-1, *rows["0"].shape[2:]))
        if self.masked:
            encoded.action_mask[~rows["goes_on"].ravel()] = True
        return encoded

    def stuck(self, encoded: Any) -> Array:
        return self.seat.stuck(encoded)

    def to_json(self) -> dict[str, Any]:
        return self.seat.to_json()

    def check_same_spaces(self, other: EnvDescription, ours: str, theirs: str) -> None:
        self.seat.check_same_spaces(other, ours, theirs)

    def _unread(self, rows: Array) -> Array:
        return ~rows["goes_on"]


class _Moves(ActionCodec):
    """Decodes an action for each player into one record for each game, of which the game takes the mover's."""

    def __init__(self, space: Space, players: int) -> None:
        super().__init__(space)
        self._players = players
        self.record_type = np.dtype([("0", record_type(space), (players,))])

    def decode(self, actions: Array) -> Array:
        records = np.empty(len(actions) // self._players, self.record_type)
        records["0"] = super().decode(actions).reshape(records["0"].shape)
        return records
