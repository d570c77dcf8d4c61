"""Self-play with default settings, scored against exact opponents.

python benchmarks/games.py tictactoe connect_four kuhn --seeds 0 1 2
"""

import argparse
import logging
import random
import tempfile
from functools import cache
from itertools import permutations, product
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv
from ruamel.yaml import YAML

import rlpipe
from rlpipe.run import Run

GAMES = 1000
_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
_WINDOWS = [
    [(row + k * down, column + k * right) for k in range(4)]
    for row, column, (down, right) in product(range(6), range(7), [(0, 1), (1, 0), (1, 1), (1, -1)])
    if row + 3 * down < 6 and 0 <= column + 3 * right < 7
]
_ROWS, _COLUMNS = np.transpose(_WINDOWS, (2, 0, 1))


@cache
def _move_values(board: tuple[int, ...]) -> dict[int, int]:
    """The result of each move under perfect play. The mover's marks are 1, and the other's -1."""
    values = {}
    for cell in (cell for cell in range(9) if not board[cell]):
        after = (*board[:cell], 1, *board[cell + 1 :])
        has_won = any(all(after[each] == 1 for each in line) for line in _LINES)
        values[cell] = 1 if has_won else -max(_move_values(tuple(-mark for mark in after)).values(), default=0)
    return values


def minimax(obs: dict[str, Any]) -> int:
    """Perfect tic-tac-toe, with ties broken at random."""
    planes = obs["observation"].reshape(9, 2)
    values = _move_values(tuple((planes[:, 0] - planes[:, 1]).tolist()))
    return random.choice([cell for cell, value in values.items() if value == max(values.values())])


def _drop(board: Any, column: int, mark: int) -> Any:
    after = board.copy()
    after[np.flatnonzero(board[:, column] == 0)[-1], column] = mark
    return after


def _wins(board: Any, column: int, mark: int) -> bool:
    return bool((_drop(board, column, mark)[_ROWS, _COLUMNS] == mark).all(1).any())


def look_ahead(obs: dict[str, Any]) -> int:
    """Connect Four, two moves deep: win at once, or else move at random so that the other cannot."""
    board = obs["observation"][..., 0] - obs["observation"][..., 1]
    legal = np.flatnonzero(obs["action_mask"]).tolist()
    winning = [column for column in legal if _wins(board, column, 1)]
    boards = {column: _drop(board, column, 1) for column in legal}
    safe = [x for x, after in boards.items() if not any(_wins(after, y, -1) for y in np.flatnonzero(after[0] == 0))]
    return int(random.choice(winning or safe or legal))


_TURNS = ["", "p", "b", "pb"]  # the passes and bets after which a player is to act


def _payoff(cards: tuple[int, ...], moves: str) -> int:
    """What the first player wins in a finished hand."""
    showdown = 1 if cards[0] > cards[1] else -1
    return {"pp": showdown, "bp": 1, "pbp": -1, "bb": 2 * showdown, "pbb": 2 * showdown}[moves]


class KuhnPoker(AECEnv):  # type: ignore[misc]
    """Kuhn poker (1950). A player sees its card and the moves so far, and passes (0) or bets (1)."""

    possible_agents = ("player_0", "player_1")
    metadata = {"name": "kuhn_poker"}  # noqa: RUF012

    def observation_space(self, agent: str) -> Any:
        return spaces.MultiDiscrete([3, len(_TURNS)])

    def action_space(self, agent: str) -> Any:
        return spaces.Discrete(2)

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.cards, self.moves = tuple(np.random.default_rng(seed).permutation(3)[:2]), ""
        self.agents, self.agent_selection = list(self.possible_agents), "player_0"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos: dict[str, Any] = {agent: {} for agent in self.agents}

    def observe(self, agent: str) -> Any:
        turn = _TURNS.index(self.moves) if self.moves in _TURNS else 0
        return np.array([self.cards[self.possible_agents.index(agent)], turn])

    def step(self, action: int) -> None:
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.moves += "pb"[action]
        self.agent_selection = self.possible_agents[len(self.moves) % 2]
        if self.moves not in _TURNS:
            won = _payoff(self.cards, self.moves)
            self.rewards, self.terminations = {"player_0": won, "player_1": -won}, dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


def exploitability(bets: dict[tuple[int, str], float]) -> float:
    """What a best response wins per hand, averaged over the seats. `bets` has the chance of a bet by card and moves."""

    def value(strategy: dict[tuple[int, str], float], cards: tuple[int, ...], moves: str = "") -> float:
        if moves not in _TURNS:
            return _payoff(cards, moves)
        bet = strategy[cards[len(moves) % 2], moves]
        return bet * value(strategy, cards, moves + "b") + (1 - bet) * value(strategy, cards, moves + "p")

    total = 0.0
    for seat, sign in enumerate((1, -1)):
        own = [key for key in bets if len(key[1]) % 2 == seat]
        responses = (bets | dict(zip(own, choices, strict=True)) for choices in product((0, 1), repeat=len(own)))
        total += max(sign * sum(value(each, cards) for cards in permutations(range(3), 2)) / 6 for each in responses)
    return total / 2


def _record(run: Run, checkpoint: str, against: Any) -> str:
    info = rlpipe.evaluate(run, checkpoint=checkpoint, against=against, episodes=GAMES).info
    shares = ", ".join(f"{name} {info[name]:.1%}" for name in ("wins", "draws", "losses"))
    return f"against {getattr(against, '__name__', against)} {shares}"


def tictactoe(run: Run, checkpoint: str) -> str:
    return _record(run, checkpoint, minimax)


def connect_four(run: Run, checkpoint: str) -> str:
    return "; ".join(_record(run, checkpoint, against) for against in ("random", look_ahead))


def kuhn(run: Run, checkpoint: str) -> str:
    policy = rlpipe.load_policy(run, checkpoint=checkpoint)
    seen = {(card, moves): np.array([card, turn]) for card in range(3) for turn, moves in enumerate(_TURNS)}
    bets = {key: float(policy.inspect(obs)["probabilities"][1]) for key, obs in seen.items()}
    return f"exploitability {exploitability(bets):.3f}"


CASES = {
    "tictactoe": ("pettingzoo:pettingzoo.classic.tictactoe_v3", 500_000, tictactoe),
    "connect_four": ("pettingzoo:pettingzoo.classic.connect_four_v3", 1_000_000, connect_four),
    "kuhn": (KuhnPoker, 1_000_000, kuhn),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--algo", default="ppo")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    overrides = {key: YAML(typ="safe").load(value) for key, value in (each.split("=", 1) for each in args.set)}
    for case, seed in product(args.cases, args.seeds):
        env, steps, score = CASES[case]
        with tempfile.TemporaryDirectory() as folder:
            config = {"max_env_step": steps, "policy": {"type": args.algo, "num_threads": 1}}
            run = rlpipe.train(config, env=env, seed=seed, out=Path(folder, "run"), overrides=overrides)
            scores = " | ".join(f"{name}: {score(run, name)}" for name in ("best", "last"))
            print(f"{case} {args.algo} seed {seed}, {run.summary['wall_seconds']:.0f} s | {scores}", flush=True)


if __name__ == "__main__":
    main()
