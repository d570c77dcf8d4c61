"""The players of a game: a policy, a function or chance, each in some of the seats."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rlpipe.data.batch import Batch
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.envs.teams.description import TeamDescription
from rlpipe.policy.base import Policy
from rlpipe.policy.functions import FunctionPolicy
from rlpipe.policy.settings import EpsilonSettings
from rlpipe.utils.dotted import lookup


class Player(ABC):
    """Chooses moves for some rows of a manager's envs. `raw` is the manager's `raw_obs`."""

    name: str

    def seed(self, seeds: np.random.SeedSequence) -> None:
        """Start its random numbers anew."""
        self._rng = np.random.default_rng(seeds)

    @abstractmethod
    def act(self, env: TeamDescription, raw: Array, inputs: Batch, rows: Array) -> Array:
        """Return a network's action for each row that `rows` flags."""

    def forget(self, rows: Array) -> None:  # noqa: B027
        """Clear any memory of these rows, whose game is over."""

    def state_dict(self) -> dict[str, Any]:
        """Return its memory of the games under way."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Restore what `state_dict` returned."""


class RandomPlayer(Player):
    """Chooses uniformly among the legal moves."""

    name = "random"

    def act(self, env: TeamDescription, raw: Array, inputs: Batch, rows: Array) -> Array:
        """Return a random action for each flagged row."""
        actions: Array = env.actions.sample(len(rows), self._rng, inputs.get("action_mask"))
        return actions[rows]


class FunctionPlayer(Player):
    """Calls a function from one player's own observation to its move, and checks that the move is legal."""

    def __init__(self, function: FunctionPolicy) -> None:
        self._function, self.name = function, function.name

    def act(self, env: TeamDescription, raw: Array, inputs: Batch, rows: Array) -> Array:
        """Return the function's action for each flagged row."""
        actions = env.actions.sample(len(rows), self._rng)  # for its shape and type
        columns = actions.reshape(len(rows), -1)
        for number, (agents, seat) in enumerate(env.groups):
            first = env.indices[agents[0]]
            games, places = np.nonzero(rows.reshape(len(raw), -1)[:, first : first + len(agents)])
            if len(games):
                chosen = self._moves(seat, raw[str(number)][games, places]).reshape(len(games), -1)
                columns[games * env.streams + first + places, : chosen.shape[1]] = chosen
        own: Array = actions[rows]
        return own

    def _moves(self, seat: EnvDescription, observations: Array) -> Array:
        actions = seat.actions.encode(self._function.actions(seat, observations))
        if seat.masked:
            self._function.refuse_forbidden(seat, actions, seat.encode(observations).action_mask)
        return actions


class PolicyPlayer(Player):
    """A policy's greedy moves, or with `samples` those with which it explores at the end of training.

    A recurrent one remembers only its own turns. No other thread may use the policy meanwhile.
    """

    def __init__(self, policy: Policy[Any], name: str, samples: bool) -> None:
        self.policy, self.name = policy, name
        self._actor = policy.collect_mode if samples else policy.eval_mode
        self._noise = torch.Generator(policy.device)
        self._exploration = final_exploration(policy) if samples else {}
        self._state = np.zeros((0, policy.state_size), np.float32)

    @classmethod
    def copy_of(cls, policy: Policy[Any], name: str) -> "PolicyPlayer":
        """A sampling player with a network of its own, into which `load` puts other weights."""
        twin = copy.deepcopy(policy)
        twin.compute_backend.never_compile()  # that goes by a count of calls, which a resume would start anew
        return cls(twin, name, samples=True)

    def load(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Play with these weights from now on."""
        self.policy.model.load_state_dict(weights)

    def seed(self, seeds: np.random.SeedSequence) -> None:
        """Start its random numbers anew."""
        self._noise.manual_seed(int(seeds.generate_state(1)[0]))

    def act(self, env: TeamDescription, raw: Array, inputs: Batch, rows: Array) -> Array:
        """Return the policy's action for each flagged row. It runs on all rows, so that their number is fixed."""
        inputs = Batch(inputs, **self._exploration)
        if self.policy.state_size:
            inputs.state = self._state
        backend = self.policy.compute_backend
        chosen = backend.act(self._actor.choose_actions, self._noise, inputs, self._actor.explores)
        if self.policy.state_size:
            following = self.policy.state_after(chosen["next_state"], chosen["action"], np.zeros(len(rows), np.float32))
            self._state = np.where(rows[:, None], following, self._state)
        own: Array = chosen["action"][rows]
        return own

    def forget(self, rows: Array) -> None:
        """Clear the recurrent state of these rows."""
        if len(self._state) != len(rows):
            self._state = np.zeros((len(rows), self.policy.state_size), np.float32)
        self._state[rows] = 0

    def state_dict(self) -> dict[str, Any]:
        """Return the recurrent state of each row."""
        return {"state": self._state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        if np.shape(state.get("state", ()))[1:] == self._state.shape[1:]:  # a resume may change the opponents
            self._state = state["state"].copy()


def final_exploration(policy: Policy[Any]) -> dict[str, Array]:
    """The inputs with which a policy explores at the end of training: the last `eps`, if it takes one."""
    if "eps" not in policy.explores_with:
        return {}
    return {"eps": np.asarray(EpsilonSettings.parse(lookup(policy.settings.model_dump(), "other.eps")).end)}


def take_turns(
    players: Sequence[Player], seated: Array, env: TeamDescription, raw: Array, inputs: Batch, actions: Array
) -> None:
    """Write into `actions` the move of each row that is to act, and whose entry in `seated` is a player's index."""
    to_act, is_over = raw["goes_on"].ravel(), (raw["terminated"] | raw["truncated"]).ravel()
    for index, player in enumerate(players):
        player.forget(is_over)
        if (rows := to_act & (seated == index)).any():
            actions[rows] = player.act(env, raw, inputs, rows)
