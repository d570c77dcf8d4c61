"""Self-play: collecting games against the present weights, earlier ones and fixed opponents."""

from typing import Any

import numpy as np
from torch import Tensor

from rlpipe.compute.tensors import to_tensors
from rlpipe.config.opponents import read_opponents
from rlpipe.config.schema import Config
from rlpipe.data.batch import Batch
from rlpipe.data.columns import Rollout
from rlpipe.data.turns import Turns
from rlpipe.envs.episode import Episode
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.sides import Sides
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.hooks import Role
from rlpipe.framework.middleware.collector import StepCollector
from rlpipe.framework.runtime import Task
from rlpipe.policy.actor import Actor
from rlpipe.policy.matches import try_out
from rlpipe.policy.players import Player, PolicyPlayer, take_turns
from rlpipe.utils.pacing import Every

_LEARNER, _POOL = -1, 0  # who has a seat; a fixed opponent has its index among the players
_STEPS_PER_RIVAL = 2048  # env steps between draws from the pool


class SelfPlayCollector(StepCollector):
    """Collects games against `games.opponents`, in which the learner takes the sides in turn.

    Against its present weights it learns from every seat. The rows of any other opponent are not `valid`.
    In a turn-based game an env step is one move. A column of `ctx.trajectories` has one player's turns, each with all
    that the player was paid until its next turn, and what it saw then.
    """

    _plays_games = True

    def __init__(self, cfg: Config, policy: Actor, env: EnvManager, random_collect_size: int | None = None) -> None:
        super().__init__(cfg, policy, env, random_collect_size)
        self.pool: list[dict[str, Tensor]] = []
        """Earlier weights, with the newest last."""
        self._pool_due, self._draw_due = Every(cfg.games.pool_every), Every(_STEPS_PER_RIVAL)
        self._turns = Turns()
        self._games = np.arange(self.envs.num_envs)  # a count for each env, which gives the learner's side
        self._opponent = np.full(self.envs.num_envs, _LEARNER)

    def on_start(self, task: Task) -> None:
        super().on_start(task)
        self._uploads_rollouts, self._on_device = self._uploads_rollouts or self._on_device, False
        self._sides, self._names = Sides(self.envs.description), self.cfg.games.opponents or ["self"]
        self._competes = self.cfg.games.competitive is not False and self._sides.count > 1
        self._pool_share = self.cfg.games.pool_share if self._competes and "self" in self._names else 0
        self._rival = PolicyPlayer.copy_of(self.policy, "pool")
        fixed = read_opponents(self._names, self.envs.description, samples=True, trust=self.cfg.is_trusted)
        try_out(fixed, self.envs)
        self._players: list[Player] = [self._rival, *fixed]
        if not task.has_role(Role.COLLECTOR):
            self.envs.close()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "pool": self.pool,
            "due": [self._pool_due.last, self._draw_due.last],
            "rival": self._rival.policy.weights(),
            "turns": self._turns.state_dict(),
            "games": self._games,
            "opponent": self._opponent,
            "players": [player.state_dict() for player in self._players],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.pool = state["pool"][-self.cfg.games.pool_size :]
        self._pool_due.last, self._draw_due.last = state["due"]
        self._rival.load(state["rival"])
        self._turns.load_state_dict(state["turns"])
        if len(state["games"]) == len(self._games):
            self._games, self._opponent = state["games"], np.minimum(state["opponent"], len(self._players) - 1)
        for player, own in zip(self._players, state["players"], strict=False):
            player.load_state_dict(own)

    def _collect(self, ctx: OnlineRLContext) -> tuple[Batch, list[Episode]]:
        self._update_pool(ctx.env_step)
        seeds = np.random.SeedSequence(int(self.rng.integers(2**63)))
        for player, own in zip(self._players, seeds.spawn(len(self._players)), strict=True):
            player.seed(own)
        if not self._sides.env.turn_based:
            return super()._collect(ctx)
        rollout, episodes = Rollout(self._steps), list[Episode]()
        for _ in range(self._steps):
            step, ended = self._step(ctx)
            rollout.add(step)
            episodes += ended.values()
        batch = self._turns.transitions(rollout.batch)
        return to_tensors(batch, self.policy.device) if self._uploads_rollouts else batch, episodes

    def _steps_taken(self, rollout: Batch) -> int:
        return self._steps * self.envs.num_envs

    def _update_pool(self, env_step: int) -> None:
        if has_grown := bool(self._pool_share) and self._pool_due(env_step):
            self.pool = [*self.pool, self._actor.on_this_thread().policy.weights()][-self.cfg.games.pool_size :]
        if self.pool and (self._draw_due(env_step) or has_grown):
            self._rival.load(self.pool[self.rng.integers(len(self.pool))])

    def _choose(self, ctx: OnlineRLContext, obs: Any) -> dict[str, Any]:
        chosen, env = super()._choose(ctx, obs), self._sides.env
        chosen["action"] = chosen["action"].copy()
        take_turns(self._players, self._seated, env, self.envs.raw_obs, Batch(env.inputs(obs)), chosen["action"])
        return chosen

    def _step(self, ctx: OnlineRLContext) -> tuple[dict[str, Any], dict[int, Episode]]:
        step, episodes = super()._step(ctx)
        if "state" in self._memory:  # a player remembers only its own turns
            waits = ~(step["valid"] | step["terminated"] | step["truncated"])
            self._memory = {"state": np.where(waits[:, None], step["state"], self._memory["state"])}
        theirs = self._seated != _LEARNER
        step["valid"], step["reward"] = step["valid"] & ~theirs, step["reward"] * ~theirs
        step["terminated"], step["truncated"] = step["terminated"] & ~theirs, step["truncated"] | theirs
        if self._competes:
            side = self._games % self._sides.count
            episodes = {i: each._replace(score=self._sides.result(each, side[i])[0]) for i, each in episodes.items()}
        self._take_seats(list(episodes))
        return step, episodes

    def _cut(self, envs: list[int], ctx: OnlineRLContext) -> None:
        super()._cut(envs, ctx)
        self._take_seats(sorted({row // self._sides.env.streams for row in envs}))

    def _take_seats(self, envs: list[int]) -> None:
        """Start a game in these envs, on the next side, against an opponent drawn at random."""
        fixed = [name for name in self._names if name != "self"]
        for index in envs:
            self._games[index] += 1
            if (name := self._names[self.rng.integers(len(self._names))]) != "self":
                self._opponent[index] = 1 + fixed.index(name)
            else:
                self._opponent[index] = _POOL if self.pool and self.rng.random() < self._pool_share else _LEARNER

    @property
    def _seated(self) -> Any:
        """Who plays each row."""
        is_ours = self._sides.of_agent == (self._games % self._sides.count)[:, None]
        return np.where(is_ours, _LEARNER, self._opponent[:, None]).ravel()
