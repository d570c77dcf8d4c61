"""Scores with and without `policy.model.rnn` on tasks that hide something, and the speed of recurrent updates.

Nothing else is set but the budget. A score is the mean return of the final weights in fresh episodes.
The task `repeat_previous` needs the package popgym.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path
from statistics import median

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from pettingzoo import ParallelEnv

import rlpipe

DELAY = 12
PLAIN = {"policy.tape": False, "policy.compile": False}


class Cue(gymnasium.Env):
    """Shows one of two cues, then nothing, and `DELAY` steps later pays 1 for naming it."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.time += 1
        ended = self.time > DELAY
        return np.float32([0, self.time == DELAY]), float(ended and action == self.cue), ended, False, {}


class TeamCue(ParallelEnv):
    """Two agents, each with a `Cue` of its own."""

    metadata = {"name": "team_cue"}  # noqa: RUF012

    def __init__(self):
        self.games = {"left": Cue(), "right": Cue()}
        self.possible_agents = list(self.games)

    def observation_space(self, agent):
        return Cue.observation_space

    def action_space(self, agent):
        return Cue.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.games)
        seeds = [None, None] if seed is None else [2 * seed, 2 * seed + 1]
        obs = {agent: self.games[agent].reset(seed=each)[0] for agent, each in zip(self.agents, seeds, strict=True)}
        return obs, {agent: {} for agent in self.agents}

    def step(self, actions):
        steps = {agent: game.step(actions[agent]) for agent, game in self.games.items()}
        self.agents = [agent for agent, step in steps.items() if not step[2]]
        return tuple({agent: step[field] for agent, step in steps.items()} for field in range(5))


def hiding(env_id, kept):
    env = gymnasium.make(env_id)
    space = spaces.Box(env.observation_space.low[kept], env.observation_space.high[kept])
    return TransformObservation(env, lambda obs: obs[kept], space)


def cartpole():
    return hiding("CartPole-v1", [0, 2])


def pendulum():
    return hiding("Pendulum-v1", [0, 1])


def repeat_previous():
    from popgym.envs import RepeatPreviousEasy

    return RepeatPreviousEasy()


def record_cues(path, episodes=200):
    """An expert's episodes of `Cue`. It acts at random until it is asked."""
    env, rng, rows = Cue(), np.random.default_rng(0), []
    for seed in range(episodes):
        obs, ended = env.reset(seed=seed)[0], False
        while not ended:
            action = env.cue if obs[1] else rng.integers(2)
            next_obs, reward, ended, *_ = env.step(action)
            rows.append((obs, action, reward, ended, next_obs))
            obs = next_obs
    names = "observations", "actions", "rewards", "terminals", "next_observations"
    np.savez(path, **dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))


CASES = {  # the algorithm, the env and the budget
    "dqn-cue": ("dqn", Cue, 60_000),
    "r2d2-cue": ("r2d2", Cue, 60_000),
    "impala-cue": ("impala", Cue, 400_000),
    "mappo-cue": ("mappo", TeamCue, 50_000),
    "bc-cue": ("bc", Cue, 2000),
    "r2d2-cartpole": ("r2d2", cartpole, 60_000),
    "sac-pendulum": ("sac", pendulum, 20_000),
    "dqn-repeat_previous": ("dqn", repeat_previous, 60_000),
}


def train(case, folder, seed, rnn, overrides, middleware=()):
    algo, env, budget = CASES[case]
    policy = {"type": algo, "model": {"rnn": rnn}, "eval": {"evaluator": {"eval_freq": 0}}}
    config = {"policy": policy, "env": {"stop_value": None}, "max_env_step": budget}
    if algo == "bc":
        record_cues(dataset := Path(folder, "cues.npz"))
        policy |= {"dataset": str(dataset), "max_updates": config.pop("max_env_step")}
    return rlpipe.train(config, env=env, seed=seed, out=Path(folder, "run"), overrides=overrides, middleware=middleware)


def score(case, seed, rnn, overrides=None):
    with tempfile.TemporaryDirectory() as folder:
        run = train(case, folder, seed, rnn, overrides)
        return rlpipe.evaluate(run, checkpoint="last", episodes=100, seed=1000).mean_return


def update_rate(case, is_plain, seconds=3):
    """Updates in a second of a whole run, once any compiled code has taken over."""
    marks = []

    def clock(ctx):
        if ctx.train_iter >= (20 if is_plain else 600):
            marks.append((time.perf_counter(), ctx.train_iter))
            rlpipe.framework.current_task().finish = marks[-1][0] - marks[0][0] > seconds

    budget = "policy.max_updates" if case == "bc-cue" else "max_env_step"
    with tempfile.TemporaryDirectory() as folder:
        train(case, folder, 0, "gru", {budget: 10**7} | (PLAIN if is_plain else {}), [clock])
    (start, first), (stop, last) = marks[0], marks[-1]
    return (last - first) / (stop - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seeds", nargs="+", default=[0, 1, 2], type=int)
    parser.add_argument("--speed", action="store_true", help="time the updates against plain torch's instead")
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    for case in args.cases:
        if args.speed:
            rates = [(update_rate(case, False), update_rate(case, True)) for _ in args.seeds]
            ratios = [fast / plain for fast, plain in rates]
            spread = f"{median(ratios):.1f}x ({min(ratios):.1f}-{max(ratios):.1f})"
            print(f"{case}: {median(fast for fast, _ in rates):.0f} updates/s, {spread} plain torch's", flush=True)
            continue
        for rnn in ("lstm" if case.startswith("r2d2") else "gru", None):
            scores = " ".join(f"{score(case, seed, rnn):.2f}" for seed in args.seeds)
            print(f"{case} with rnn {rnn}: {scores}", flush=True)


if __name__ == "__main__":
    main()
