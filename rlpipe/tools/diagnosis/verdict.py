"""Reach the verdict at the end of a run, and add it to the summary."""

import logging
from contextlib import closing, suppress
from dataclasses import asdict

import numpy as np
from torch import nn

from rlpipe.config.opponents import read_opponents
from rlpipe.config.schema import Config
from rlpipe.envs.atari import is_atari
from rlpipe.envs.settings import EnvSettings
from rlpipe.policy.functions import FunctionPolicy
from rlpipe.policy.matches import play_matches
from rlpipe.policy.players import FunctionPlayer, Player, PolicyPlayer, RandomPlayer
from rlpipe.run.folder import Run
from rlpipe.run.verdict import BASELINE, BEST, FINAL, RANDOM, Score, Verdict
from rlpipe.tools.diagnosis import play
from rlpipe.tools.diagnosis.checks import run_checks
from rlpipe.tools.diagnosis.evidence import Allowance, Evidence, Skip, scores_of
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.seeding import seed_sequence

log = logging.getLogger(__name__)

_STEPS_PER_UPDATE = 20  # env steps take about as long as one update
_LEAST_WORK = 10_000  # steps, below which a run gets no verdict unless it has a baseline
_PLAYS = 6  # the final and the best weights, two constant actions, and random play twice
_SHARE_OF_WORK, _SHARE_OF_STEPS = 0.05, 0.5
_MOST_STEPS = 20_000  # for one player
_RANDOM_STEPS = 2000  # that the checks of the env need


def add_verdict(run: Run, cfg: Config, model: nn.Module | None, baseline: FunctionPolicy | None) -> Verdict | None:
    """Score and diagnose a run that has ended. A failure in this is only a warning."""
    try:
        if verdict := _reach_verdict(run, cfg, model, baseline):
            with run.lock():
                run.write_summary(run.summary | {"verdict": asdict(verdict)})
    except Exception as error:
        log.warning("The run is saved, but has no verdict, because of %s: %s", type(error).__name__, error)
        return None
    return verdict


def is_evaluated(cfg: Config) -> bool:
    pace = cfg.policy.eval.evaluator
    return bool((pace.eval_freq or pace.eval_every_steps) and (cfg.env.env_id or cfg.env.eval_env_id))


def _reach_verdict(run: Run, cfg: Config, model: nn.Module | None, baseline: FunctionPolicy | None) -> Verdict | None:
    summary = run.summary
    work = summary["env_step"] + _STEPS_PER_UPDATE * summary["train_iter"]
    if work < _LEAST_WORK and not (baseline or cfg.policy.get("constraints")):
        return None
    evaluations = [row["eval_length"] for row in run.metrics if row.get("eval_length")]
    # The share of steps limits the cost in a slow env, where updates take less time than `work` assumes.
    steps_taken = summary["env_step"] + cfg.env.n_evaluator_episode * sum(evaluations)
    steps = min(_SHARE_OF_WORK * work / _PLAYS, _SHARE_OF_STEPS * steps_taken / _PLAYS, _MOST_STEPS)

    def find_env() -> EnvSettings:
        if not (evaluations and is_evaluated(cfg)):
            raise Skip("evaluation is off")
        return cfg.env

    allowance = Allowance(int(steps), int(max(steps, min(_RANDOM_STEPS, steps_taken / _PLAYS))))
    with closing(Evidence(run, find_env, allowance, model, trust=True)) as evidence:
        try:
            scores = (
                _match_scores(evidence, cfg, baseline) if cfg.games.evaluate_against else _scores(evidence, baseline)
            )
        except Skip as reason:
            scores = []
            if baseline:
                log.warning("The baseline was not scored: %s", reason)
        verdict = Verdict(scores, run_checks(evidence).findings)
    return verdict if verdict.scores or verdict.findings else None


def _scores(evidence: Evidence, baseline: FunctionPolicy | None) -> list[Score]:
    played, default = {FINAL: evidence.final}, FINAL
    with suppress(Skip):
        if evidence.run.weights_path().stem == "best" and evidence.best is not evidence.final:
            played[BEST], default = evidence.best, BEST
    if baseline:
        try:
            played[BASELINE] = _play_baseline(evidence, baseline)
        except (UsageError, RunError) as error:
            log.warning("The baseline was not scored: %s", error)
    played[RANDOM] = evidence.random[: len(evidence.final)]
    scores = []
    for name, traces in played.items():
        returns = scores_of(traces)
        standard_error = returns.std(ddof=1) / np.sqrt(len(returns))
        cut = sum(not trace.has_ended for trace in traces)
        scores.append(Score(name, float(returns.mean()), float(standard_error), len(returns), name == default, cut))
    return scores


def _match_scores(evidence: Evidence, cfg: Config, baseline: FunctionPolicy | None) -> list[Score]:
    """The scores in a game, against the opponents of its evaluations."""
    envs = evidence.game_envs
    opponents = read_opponents(cfg.games.evaluate_against or [], envs.description, samples=False, trust=cfg.is_trusted)
    players: dict[str, Player] = {FINAL: PolicyPlayer(evidence.policy("last").policy, FINAL, samples=False)}
    if evidence.run.weights_path().stem == "best" and not evidence.best_is_last():
        players[BEST] = PolicyPlayer(evidence.policy("best").policy, BEST, samples=False)
    default = BEST if BEST in players else FINAL
    if baseline:
        players[BASELINE] = FunctionPlayer(baseline)
    scores, count = [], max(cfg.env.n_evaluator_episode, 2)
    for name, player in {**players, RANDOM: RandomPlayer()}.items():
        seeds = seed_sequence(cfg.seed, "diagnose")
        games = play_matches(player, opponents, envs, count, seeds, cfg.env.max_evaluator_steps)
        returns = np.array([game.score for game in games])
        standard_error = float(returns.std(ddof=1) / np.sqrt(count))
        against = " and ".join(each.name for each in opponents)
        scores.append(Score(name, float(returns.mean()), standard_error, count, name == default, against=against))
    return scores


def _play_baseline(evidence: Evidence, baseline: FunctionPolicy) -> list[play.Trace]:
    """The function gets the env's own observations, even if the run stacks them."""
    settings, envs = evidence.env_settings, None
    if settings.frame_stack not in (None, 1) and not is_atari(settings):
        envs = evidence.open_envs(settings.model_copy(update={"frame_stack": None}))
    # Its episodes may be far longer than any of the run's, so they are cut early only if the run's are too.
    cut = settings.max_evaluator_steps if all(trace.has_ended for trace in evidence.final) else 0
    return evidence.play_like_final(play.following(baseline), envs, cut)
