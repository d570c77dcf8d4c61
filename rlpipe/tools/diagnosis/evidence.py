"""What the checks look at: a run's settings and metrics, and episodes that are played when a check asks for them."""

import copy
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from rlpipe.config.remedies import discount_key
from rlpipe.config.stored import read_config
from rlpipe.envs.factory import open_manager
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.spaces.records import Array
from rlpipe.run.folder import Run
from rlpipe.run.verdict import Finding
from rlpipe.tools.diagnosis import play
from rlpipe.tools.diagnosis.play import Player, Trace
from rlpipe.tools.report.statistics import t_95
from rlpipe.tools.trained import TrainedPolicy, load_policy
from rlpipe.utils.clock import UPDATES, clock_of
from rlpipe.utils.errors import UsageError
from rlpipe.utils.plain import flattened
from rlpipe.utils.seeding import seed_sequence

_FEWEST_EPISODES, _MOST_EPISODES = 5, 500
_CLOSE_CALL_EPISODES = 20
_LEAST_CUT = 1000  # steps, before which no episode is cut


class Skip(Exception):
    """Raise this in a check that cannot apply to the run, with the reason."""


@dataclass(frozen=True)
class Allowance:
    """How much one player may play. Each finishes at least five episodes."""

    steps: int
    random_steps: int
    """Random play is also what the checks of the env learn from, so it may get more."""
    seconds: float = math.inf


class Lead(NamedTuple):
    """The mean difference in return between episodes with the same seeds."""

    mean: float
    margin: float
    """Half the width of its 95% confidence interval."""

    @classmethod
    def of(cls, ours: list[Trace], theirs: list[Trace]) -> "Lead":
        count = min(len(ours), len(theirs))
        gaps = scores_of(ours[:count]) - scores_of(theirs[:count])
        return cls(float(gaps.mean()), float(t_95(count - 1) * gaps.std(ddof=1) / np.sqrt(count)))

    @property
    def is_clear(self) -> bool:
        return self.mean > self.margin


class Evidence:
    """What a check gets. Episodes are played when they are first read, and all players start from the same seeds.

    Reading something that this run lacks raises `Skip`.
    """

    def __init__(
        self,
        run: Run,
        find_env: Callable[[], EnvSettings],
        allowance: Allowance,
        model: nn.Module | None = None,
        trust: bool = False,
    ) -> None:
        self.run = run
        """The run."""
        self.config: dict[str, Any] = flattened(read_config(run))
        """Its settings, by dotted key."""
        self.summary: dict[str, Any] = run.summary if run.summary_path.exists() else {}
        """Its `summary.json`, which is empty while it runs or if it was killed."""
        self.findings: list[Finding] = []
        """Those of the earlier checks."""
        self._rows = run.metrics
        self.clock = clock_of([self.summary, *self._rows])
        self._find_env, self._allowance, self._model, self._trust = find_env, allowance, model, trust
        self._policies: dict[str, TrainedPolicy] = {}
        self._closing = ExitStack()
        self.close = self._closing.close

    # What is stored

    def metric(self, name: str) -> Array:
        """The logged values of a metric, in order. There are none if the run never logged it."""
        return np.array([row[name] for row in self._rows if row.get(name) is not None], float)

    def count(self, counter: str) -> int:
        """How far the run came in `env_step` or `train_iter`."""
        return max(int(each.get(counter, 0)) for each in (self.summary, *self._rows))

    @property
    def is_offline(self) -> bool:
        """Whether the run learned from a dataset alone."""
        return self.clock == UPDATES

    @property
    def gamma(self) -> float:
        """The discount factor."""
        return float(self.config.get(discount_key(self.config), 1))

    @cached_property
    def longest_episode(self) -> int:
        """The highest mean episode length that the run logged, or 0."""
        return math.ceil(max([0, *self.metric("episode_length"), *self.metric("eval_length")]))

    def policy(self, checkpoint: str = "last") -> TrainedPolicy:
        """The policy of a checkpoint."""
        if checkpoint not in self._policies:
            try:
                path = self.run.weights_path(checkpoint)
            except UsageError:
                raise Skip(f"the run has no checkpoint {checkpoint}") from None
            self._policies[checkpoint] = load_policy(path, model=copy.deepcopy(self._model), trust=self._trust)
        return self._policies[checkpoint]

    def best_is_last(self) -> bool:
        """Whether the checkpoints `best` and `last` hold the same weights."""
        best, last = (self.policy(name).policy.weights() for name in ("best", "last"))
        return all(best[name].equal(last[name]) for name in best)

    # What is played

    @cached_property
    def env_settings(self) -> EnvSettings:
        return self._find_env()

    @property
    def envs(self) -> EnvManager:
        """The envs in which the run was evaluated."""
        if self.config.get("games.evaluate_against"):
            raise Skip("the env is a game, in which a score depends on the opponent")
        return self.game_envs

    @property
    def game_envs(self) -> EnvManager:
        """Like `envs`, also for a game."""
        if not self._is_replayable:
            raise Skip("the env has replayable = False, so nothing is played in it")
        return self._envs

    @cached_property
    def _envs(self) -> EnvManager:
        return self.open_envs(self.env_settings)

    @cached_property
    def _is_replayable(self) -> bool:
        return all(self._envs.ask_runners("is_replayable") or ())

    def open_envs(self, settings: EnvSettings) -> EnvManager:
        count = min(settings.evaluator_env_num, settings.n_evaluator_episode)
        return self._closing.enter_context(closing(open_manager(settings, count)))

    @cached_property
    def random(self) -> list[Trace]:
        """Episodes of random play."""
        return self._play_within_allowance(play.at_random, self._allowance.random_steps)

    @cached_property
    def final(self) -> list[Trace]:
        """Greedy episodes of the final weights. If a few cannot tell them from random play, both play more."""
        player, random = self._greedy("last"), self.random
        traces = self._play_within_allowance(player, self._allowance.steps, len(random))
        deadline = time.monotonic() + self._allowance.seconds
        while len(traces) < _CLOSE_CALL_EPISODES and time.monotonic() < deadline:
            if abs((lead := Lead.of(traces, random)).mean) >= lead.margin:
                break
            number = len(traces) // self.round_size
            traces += self.play_round(player, number)
            if len(random) < len(traces):
                random += self.play_round(play.at_random, number)
        return traces

    @cached_property
    def best(self) -> list[Trace]:
        """Greedy episodes of the checkpoint `best`."""
        if self.best_is_last():
            return self.final
        return self.play_like_final(self._greedy("best"))

    @cached_property
    def constant(self) -> list[Trace]:
        """Episodes of the better of two constant actions: the final policy's usual one, and zero."""
        if self.envs.description.masked:
            raise Skip("a constant action may be illegal in this env")
        actions = np.concatenate([trace.action for trace in self.final])
        usual = np.array([_usual(column) for column in actions.T])
        played = [self.play_like_final(play.constant(usual))]
        with suppress(Skip):
            played.append(self.idle)
        return max(played, key=lambda traces: scores_of(traces).mean())

    @cached_property
    def idle(self) -> list[Trace]:
        """Episodes of the action zero, or of the legal action that is nearest to it."""
        env = self.envs.description
        if env.masked or env.multi_agent:
            raise Skip("the env has action masks or several agents")
        codec = env.actions
        low = [0] * len(codec.choices) + [-1] * codec.dimensions
        high = [options - 1 for options in codec.choices] + [1] * codec.dimensions
        return self.play_like_final(play.constant(codec.encode(np.zeros(1, env.action_type)).ravel().clip(low, high)))

    @cached_property
    def repeats(self) -> bool:
        """Whether the same seeds and actions give the same episodes."""
        return all(map(Trace.repeats, self.random, self.play_round(play.at_random, 0)))

    @cached_property
    def random_anew(self) -> list[Trace]:
        """Episodes of other random actions, from the first seeds of `random`."""
        rounds = math.ceil(len(self.random) / self.round_size / 4)
        return [trace for number in range(rounds) for trace in self.play_round(play.at_random_anew, number)]

    @property
    def round_size(self) -> int:
        """The episodes that are played at once."""
        return min(self.envs.num_envs, play.MOST_ENVS)

    def play_like_final(self, player: Player, envs: EnvManager | None = None, cut: int = 0) -> list[Trace]:
        """Play as many episodes as `final` has."""
        rounds = len(self.final) // self.round_size
        return [trace for number in range(rounds) for trace in self.play_round(player, number, envs, cut)]

    def play_round(self, player: Player, number: int, envs: EnvManager | None = None, cut: int = 0) -> list[Trace]:
        """Play an episode in each env, from the seeds of round `number`."""
        seeds = seed_sequence(int(self.config.get("seed", 0)), "diagnose", number)
        return play.play_round(envs or self.envs, player, seeds, cut or self._cut)

    @cached_property
    def _cut(self) -> int:
        """The steps after which an episode is cut. One that the run has seen ending is not."""
        limit = self.env_settings.max_evaluator_steps
        lengths = [*self.metric("episode_length"), *(each for each in self.metric("eval_length") if each < limit)]
        return min(limit, max(_LEAST_CUT, math.ceil(2 * max(lengths, default=0))))

    def _greedy(self, checkpoint: str) -> Player:
        trained = self.policy(checkpoint)
        trained.env.adapt(self.envs.description, "The policy")
        return play.greedy(trained.policy.eval_mode)

    def _play_within_allowance(self, player: Player, steps: int, episodes: int = _MOST_EPISODES) -> list[Trace]:
        traces: list[Trace] = []
        deadline = time.monotonic() + self._allowance.seconds
        while len(traces) < _FEWEST_EPISODES or (steps > 0 and len(traces) < episodes and time.monotonic() < deadline):
            played = self.play_round(player, len(traces) // self.round_size)
            traces += played
            steps -= self.envs.num_envs * max(map(len, played))
        return traces


def scores_of(traces: list[Trace]) -> Array:
    return np.array([trace.score for trace in traces])


def _usual(values: Array) -> float:
    """The most frequent of whole numbers, or else the mean."""
    if (values % 1).any():
        return float(values.mean())
    options, counts = np.unique(values, return_counts=True)
    return float(options[counts.argmax()])
