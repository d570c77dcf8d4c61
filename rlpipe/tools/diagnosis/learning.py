"""Checks of the learning itself: the size of the critic's values, and of the updates."""

import math
from contextlib import suppress

import numpy as np

from rlpipe.config.remedies import HIGH_RATE, USUAL_RATE, as_flags, learning_rates, stability_remedy
from rlpipe.envs.spaces.records import Array
from rlpipe.run.verdict import Finding
from rlpipe.run.weights import load_weights
from rlpipe.tools.diagnosis.evidence import Evidence, Skip
from rlpipe.tools.diagnosis.symptoms import beats_simple_policies, does_badly, learning_curve, scores_text, trend
from rlpipe.utils.errors import UsageError
from rlpipe.utils.numbers import readable

# How far values may lie outside their bounds, in multiples of the larger bound. Early on, the reward unit still varies.
_MARGIN, _FAILING_MARGIN, _EARLY_MARGIN = 2.0, 0.2, 20.0
_TINY_KL, _USUAL_KL, _HIGH_KL = 1e-5, 0.02, 0.04
_HARMFUL_EARLY_KL, _HARMFUL_KL = 0.08, 0.25  # it grows in a healthy run as a Gaussian policy narrows
_LOST_ENTROPY = 0.1  # the share that is left of a uniform choice's
_TINY_RATE = 1e-5


def diverged(evidence: Evidence) -> Finding | None:
    """The critic's values or errors are beyond what the rewards allow, or something became NaN."""
    if finding := stopped_by_divergence(evidence):
        return finding
    health, remedy = evidence.summary.get("health", {}), stability_remedy(evidence.config)
    unit = _reward_unit(evidence)
    values = unit * evidence.metric("q_value")
    if not len(values):
        if health.get("value") is None:
            raise Skip("the run logged no values of a critic")
        values = np.array([health["value"]])
    is_failing = does_badly(evidence)
    least, most = _reward_range(evidence)
    low, high = _value_range(evidence, least, most, unit, is_failing)
    size = max(-low, high)
    rewards = f"of {readable(most)}" if least == most else f"from {readable(least)} to {readable(most)}"
    allowed = f"rewards {rewards} allow values from {readable(low)} to {readable(high)}"
    limits = np.full(len(values), np.inf)  # at a usual learning rate, a run that does well has recovered
    if is_failing:
        limits[len(values) // 4 :] = _FAILING_MARGIN
        if not evidence.config.get("policy.init_from"):
            limits[: len(values) // 4] = _EARLY_MARGIN
    else:
        if max(learning_rates(evidence.config).values(), default=0) >= HIGH_RATE:
            limits[:] = _EARLY_MARGIN
        _end(limits)[:] = _MARGIN
    if (excess := np.maximum(values - high, low - values) / size / limits).max() > 1:
        text = f"The critic's mean value reached {readable(values[excess.argmax()])}, but {allowed}."
        return Finding("diverged", text, remedy)
    losses = evidence.metric("critic_loss") if len(evidence.metric("critic_loss")) else evidence.metric("loss")
    if len(evidence.metric("q_value")) and len(losses) and is_failing:
        error = unit * math.sqrt(max(_end(losses).max(), 0))
        if error > (1 + _MARGIN) * size:
            return Finding("diverged", f"The critic's typical error reached {readable(error)}, but {allowed}.", remedy)
    return None


def stopped_by_divergence(evidence: Evidence) -> Finding | None:
    if stored := evidence.summary.get("health", {}).get("stopped_by"):
        return Finding(**stored)
    if "became NaN or infinite" in (error := evidence.summary.get("error", "")):
        what = error.removeprefix("RunError: ").partition(". ")[0]
        return Finding("diverged", f"{what}.", stability_remedy(evidence.config))
    return None


def updates_too_large(evidence: Evidence) -> Finding | None:
    """The policy moves too far in an update, or lost its entropy at once, or its learning rate is extreme."""
    kl, rates = evidence.metric("approx_kl"), learning_rates(evidence.config)
    rate, remedy = max(rates.values(), default=0), stability_remedy(evidence.config)
    early, overall = (np.median(_start(kl)), np.median(kl)) if len(kl) else (0.0, 0.0)
    typical = max(early, overall)
    is_harmful = early > _HARMFUL_EARLY_KL or overall > _HARMFUL_KL
    if evidence.summary.get("status") == "solved":
        return None
    if is_harmful or (typical > _HIGH_KL and (rate >= HIGH_RATE or does_badly(evidence))):
        text = f"The KL divergence between successive policies was {typical:.2g}, where about {_USUAL_KL} is usual."
        return Finding("updates_too_large", text, remedy)
    if not does_badly(evidence):
        return None
    entropy, choices = evidence.metric("entropy"), evidence.envs.description.actions.choices
    if len(entropy) and choices and not evidence.is_offline:
        uniform, lowest = np.log(choices).sum(), _start(entropy).min()
        if lowest < _LOST_ENTROPY * uniform and not evidence.envs.description.masked:
            text = f"Entropy fell from {uniform:.2g} to {lowest:.2g} early in the run, so exploration stopped."
            return Finding("updates_too_large", f"{text} {scores_text(evidence)}", remedy)
    if rate >= HIGH_RATE:
        text = f"The learning rate is {rate:g}, which is {rate / USUAL_RATE:,.0f} times the usual one."
        return Finding("updates_too_large", f"{text} {scores_text(evidence)}", remedy)
    return None


def updates_too_small(evidence: Evidence) -> Finding | None:
    """The run made no progress, and its policy hardly moved. This gives `no_progress` with a remedy for that."""
    if not evidence.count("train_iter"):
        text = f"The run made no update in {evidence.count('env_step'):,} steps."
        return Finding("no_progress", text, "Train for longer, or lower policy.random_collect_size if it is set.")
    kl, rates = evidence.metric("approx_kl"), learning_rates(evidence.config)
    tiny = {key: rate for key, rate in rates.items() if rate <= _TINY_RATE}
    if tiny:
        text = f"The learning rate is {min(tiny.values()):g}, where {USUAL_RATE:g} is usual."
    elif len(kl) and 0 < kl.max() < _TINY_KL:
        text = f"The KL divergence between successive policies was at most {kl.max():.2g}, where {_USUAL_KL} is usual."
    else:
        return None
    # An untrained network may beat them by luck, so with a tiny rate the curve must have risen too.
    if beats_simple_policies(evidence) and (not tiny or trend(learning_curve(evidence)) > 2):
        return None
    higher = dict.fromkeys(tiny, USUAL_RATE) or {key: 10.0 * rate for key, rate in rates.items()}
    return Finding("no_progress", f"{text} {scores_text(evidence)}", f"Take larger steps: {as_flags(higher)}")


def _reward_unit(evidence: Evidence) -> float:
    """The reward that the critic counts as 1."""
    try:
        return float(load_weights(evidence.run.weights_path("last"))[1]["reward_unit"] or 1)
    except UsageError:
        raise Skip("the run has no final weights") from None


def _reward_range(evidence: Evidence) -> tuple[float, float]:
    """The least and the greatest reward: those that training saw, or if the run did not note them, those of play."""
    if "least_reward" in (health := evidence.summary.get("health", {})):
        return health["least_reward"], health["most_reward"]
    traces = evidence.random + evidence.final
    with suppress(Skip):
        traces += evidence.best
    rewards = np.concatenate([trace.reward for trace in traces])
    if not rewards.any():
        raise Skip("no reward was seen to compare the values with")
    return float(rewards.min()), float(rewards.max())


def _value_range(evidence: Evidence, least: float, most: float, unit: float, is_failing: bool) -> tuple[float, float]:
    """The least and the greatest discounted return, with any bonuses, and room for a new network's outputs."""
    horizon = 1 / (1 - evidence.gamma) if evidence.gamma < 1 else math.inf
    if evidence.gamma > 0.999 and is_failing:  # bootstrapping at a time limit then lets values grow without end
        horizon = min(horizon, evidence.longest_episode or math.inf)
    if horizon == math.inf:
        raise Skip("without a discount, values have no bound")
    alpha, entropy = evidence.metric("alpha"), evidence.metric("entropy")
    bonus = 10 * evidence.config.get("policy.rnd_exploration.weight", 0)
    if len(alpha) and len(entropy):
        bonus += unit * alpha.max() * np.abs(entropy).max()
    return min(horizon * (least - bonus), -unit), max(horizon * (most + bonus), unit)


def _start(values: Array) -> Array:
    return values[: max(2, len(values) // 5)]


def _end(values: Array) -> Array:
    return values[-max(1, len(values) // 10) :]
