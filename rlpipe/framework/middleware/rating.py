"""Rating a game's policy by matches against its earlier weights."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from rlpipe.config.schema import Config
from rlpipe.envs.factory import configure_manager
from rlpipe.envs.managers.base import EnvManager
from rlpipe.framework.context import Evaluation, OnlineRLContext
from rlpipe.framework.middleware.base import Seeded
from rlpipe.framework.runtime import Task
from rlpipe.framework.session.setup import Uses
from rlpipe.policy.base import Policy, policy_of
from rlpipe.policy.matches import play_matches
from rlpipe.policy.players import PolicyPlayer

_RIVALS = 3


class elo_rater(Seeded):
    """Adds an Elo `rating` to each evaluation, by which `CkptSaver` then chooses `best`. Put it before that.

    The evaluated weights play `env.n_evaluator_episode` games against the three highest-rated earlier ones. Both sides
    sample their moves, since greedy players would repeat one game. The first weights have the rating 0.
    """

    purpose = "rating"

    def __init__(self, cfg: Config, policy: Policy[Any], env: EnvManager) -> None:
        self.cfg, self.policy, self.envs = cfg, policy_of(policy), configure_manager(env, cfg.env)
        self.uses = Uses(cfg=cfg, policy=self.policy, envs=self.envs)
        self._rivals: list[tuple[float, dict[str, Tensor]]] = []

    def on_start(self, task: Task) -> None:
        self._player, self._rival = (PolicyPlayer.copy_of(self.policy, name) for name in ("player", "rival"))

    def __call__(self, ctx: OnlineRLContext) -> None:
        """It works in `on_evaluation`, so that it also rates what an evaluator on another node has scored."""

    def on_evaluation(self, result: Evaluation) -> None:
        self._player.load(result.weights)
        estimates = [rating + self._advantage_over(weights) for rating, weights in self._rivals]
        result.info["rating"] = rating = float(np.mean(estimates or [0]))
        self._rivals = sorted([*self._rivals, (rating, result.weights)], key=lambda rival: rival[0])[-_RIVALS:]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "rivals": self._rivals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._rivals = list(state["rivals"])

    def close(self) -> None:
        self.envs.close()

    def _advantage_over(self, weights: dict[str, Tensor]) -> float:
        self._rival.load(weights)
        count = 2 * math.ceil(self.cfg.env.n_evaluator_episode / len(self._rivals) / 2)
        seed, limit = int(self.rng.integers(2**63)), self.cfg.env.max_evaluator_steps
        games = play_matches(self._player, [self._rival], self.envs, count, seed, limit)
        return elo_difference([game.info.get("lead", 0.0) for game in games])


def elo_difference(leads: list[float]) -> float:
    """The difference in rating that games with these leads suggest: `400 * log10(score / (1 - score))`.

    The largest lead counts as a whole win and smaller ones in proportion, so stakes matter and their unit does not.
    One draw is added, which keeps a clean sweep finite.
    """
    largest = max(map(abs, leads)) or 1
    score = 0.5 + sum(leads) / largest / (len(leads) + 1) / 2
    return 400 * math.log10(score / (1 - score))
