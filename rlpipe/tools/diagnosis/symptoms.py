"""Checks of what a run has achieved: its returns beside its own best, random play and a constant action."""

import math
from contextlib import suppress

import numpy as np

from rlpipe.config.remedies import as_flags, lower_rates, stability_remedy, unstable_settings
from rlpipe.envs.spaces.records import Array
from rlpipe.run.verdict import Finding
from rlpipe.tools.diagnosis import play
from rlpipe.tools.diagnosis.evidence import Evidence, Lead, Skip, scores_of
from rlpipe.tools.diagnosis.play import Trace
from rlpipe.utils.numbers import readable

_LOST_SHARE = 0.75  # of the best weights' lead over random play
_NEGLIGIBLE_SHARE = 0.02  # of a constant action's lead over random play
_CLEAR_TREND = 3.0  # standard errors
_CHANGES = 30  # episodes with one other action, of which none may beat a constant action for it to count as best


def limit_not_met(evidence: Evidence) -> Finding | None:
    """No evaluation of trained weights kept all of `policy.constraints`."""
    prefix = "policy.constraints."
    limits = {key.removeprefix(prefix): limit for key, limit in evidence.config.items() if key.startswith(prefix)}
    costs = evidence.summary.get("best_eval_info", {})
    missed = [key for key, limit in limits.items() if costs.get(key, -math.inf) > limit]
    if not missed:
        return None
    found = " and ".join(f"{key} {readable(costs[key])}, over its limit of {readable(limits[key])}" for key in missed)
    return Finding(
        "limit_not_met",
        f"No evaluation was within the limits. The checkpoint best is the one that came nearest, with {found}.",
        "Train for longer, or check that any policy can keep the limit.",
    )


def collapsed(evidence: Evidence) -> Finding | None:
    """The final weights have lost most of what the best ones had gained over random play."""
    _require_scores(evidence)
    if evidence.summary.get("status") == "solved":  # it stopped at its best, and only ended that iteration
        return None
    gain, loss = Lead.of(evidence.best, evidence.random), Lead.of(evidence.best, evidence.final)
    if not (gain.is_clear and loss.is_clear and loss.mean > _LOST_SHARE * gain.mean):
        return None
    remedy = _general_remedy(evidence) if evidence.findings else stability_remedy(evidence.config)
    best, final, random = (_mean(evidence, each) for each in (evidence.best, evidence.final, evidence.random))
    return Finding(
        "collapsed",
        f"The best weights return {best} over {len(evidence.final)} episodes, but the final ones {final}, "
        f"and random play {random}.",
        f"Use the checkpoint best. {remedy}",
    )


def worse_than_random(evidence: Evidence) -> Finding | None:
    """The final weights are clearly below random play, and are not improving."""
    _require_scores(evidence)
    if not Lead.of(evidence.random, evidence.final).is_clear or is_improving(evidence):
        return None
    return Finding("worse_than_random", scores_text(evidence), _general_remedy(evidence))


def no_progress(evidence: Evidence) -> Finding | None:
    """The final weights are no better than a constant action or random play, and are not improving."""
    if not _is_stuck(evidence) or _has_learned_the_best_constant(evidence):
        return None
    return Finding("no_progress", scores_text(evidence), _general_remedy(evidence))


def beats_simple_policies(evidence: Evidence) -> bool:
    """Whether the final weights beat random play and a constant action.

    Few noisy episodes cannot show a small lead, so any lead counts if the learning curve has clearly risen.
    """
    if evidence.summary.get("status") == "solved":
        return True
    _require_scores(evidence)
    has_risen = trend(learning_curve(evidence)) > _CLEAR_TREND
    over_random = Lead.of(evidence.final, evidence.random)
    if not (over_random.is_clear or (has_risen and over_random.mean > 0)):
        return False
    if _sees_one_observation(evidence) or evidence.envs.description.masked:  # a bandit's best policy is constant
        return True
    lead = Lead.of(evidence.final, evidence.constant)
    return lead.mean > _NEGLIGIBLE_SHARE * over_random.mean and (lead.is_clear or has_risen or over_random.is_clear)


def does_badly(evidence: Evidence) -> bool:
    """Whether the run has a symptom. Some causes are reported only then, since a run may do well despite them."""
    with suppress(Skip):
        if _is_stuck(evidence) or collapsed(evidence):
            return True
    return False


def is_improving(evidence: Evidence) -> bool:
    """Whether the learning curve still rose clearly in the second half of the run."""
    curve = learning_curve(evidence)
    return trend(curve[min(len(curve) // 2, max(0, len(curve) - 5)) :]) > _CLEAR_TREND


def learning_curve(evidence: Evidence) -> Array:
    return evidence.metric("eval_return" if evidence.is_offline else "episode_return")


def trend(values: Array) -> float:
    """The slope of a least-squares line in units of its standard error, or 0 for fewer than four values."""
    if len(values) < 4 or not np.ptp(values):
        return 0.0
    correlation = np.corrcoef(np.arange(len(values)), (values - values.mean()) / np.ptp(values))[0, 1]
    return float(correlation * np.sqrt((len(values) - 2) / max(1 - correlation**2, 1e-12)))


def scores_text(evidence: Evidence) -> str:
    text = f"The final weights return {_mean(evidence, evidence.final)} over {len(evidence.final)} episodes, "
    with suppress(Skip):
        text += f"a constant action {_mean(evidence, evidence.constant)}, "
    return f"{text}and random play {_mean(evidence, evidence.random)}."


def _is_stuck(evidence: Evidence) -> bool:
    return not (beats_simple_policies(evidence) or is_improving(evidence))


def _has_learned_the_best_constant(evidence: Evidence) -> bool:
    """Whether the final weights match a constant action that no change of a single action improves on.

    They must beat the action zero too, since doing nothing is a common local optimum.
    """
    final, size = evidence.final, evidence.round_size
    if not (Lead.of(final, evidence.random).is_clear and evidence.repeats) or evidence.envs.description.multi_agent:
        return False
    constant, rng = evidence.constant, np.random.default_rng(0)
    if Lead.of(constant, final).is_clear or not Lead.of(final, evidence.idle).is_clear:
        return False
    for attempt in range(math.ceil(_CHANGES / size)):
        number = attempt % (len(constant) // size)
        originals = constant[number * size : (number + 1) * size]
        player = play.constant(constant[0].action[0], [int(rng.integers(len(trace))) for trace in originals])
        if (scores_of(evidence.play_round(player, number)) > scores_of(originals)).any():
            return False
    return True


def _require_scores(evidence: Evidence) -> None:
    if any(trace.has_rivals for trace in evidence.random + evidence.final):
        raise Skip("the agents compete, so their total return does not measure skill")
    imitates = evidence.config.get("policy.expert") or evidence.config.get("policy.reward_model")
    if imitates and not np.ptp(scores_of(evidence.random + evidence.final)):
        raise Skip("the env's rewards do not measure skill, and the run did not need them")


def _mean(evidence: Evidence, traces: list[Trace]) -> str:
    return readable(scores_of(traces[: len(evidence.final)]).mean())


def _sees_one_observation(evidence: Evidence) -> bool:
    first = evidence.random[0].obs[0]
    return all((trace.obs[:-1] == first).all() for trace in evidence.random)


def _general_remedy(evidence: Evidence) -> str:
    if evidence.findings:
        return f"Start with {evidence.findings[0].code}, above."
    if unstable_settings(evidence.config):
        return stability_remedy(evidence.config)
    source = "the dataset has good episodes" if evidence.is_offline else "the reward pays for what you want"
    return (
        f"Check that {source}, and that the observation shows what the best action depends on. "
        f"Then train for longer, or take smaller steps: {as_flags(lower_rates(evidence.config))}"
    )
