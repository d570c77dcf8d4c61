"""Checks of the env: its episodes, actions, observations and rewards, and whether the discount suits it."""

import math

import numpy as np

from rlpipe.config.remedies import FROZEN_REMEDY, USUAL_DISCOUNT, as_flags, discount_key, no_reward_remedy
from rlpipe.envs.spaces.records import Array
from rlpipe.run.verdict import Finding
from rlpipe.tools.diagnosis import play, prediction
from rlpipe.tools.diagnosis.evidence import Evidence, Lead, Skip, scores_of
from rlpipe.tools.diagnosis.symptoms import does_badly
from rlpipe.utils.numbers import readable

_FEWEST_STEPS = 500  # of random play, for a statistical test
_FEWEST_ROWS = 3  # of mean returns, whose being equal shows that all returns were
_UNEXPLAINED = 0.1  # the least share of a variance that one observation must leave
_UNEXPLAINED_IF_LATE = 0.5  # higher, since a force shows in a position one step late, which does no harm
_HISTORY_GAIN = 4  # the least factor by which a history must cut that share
_SHORT_HORIZON = 8  # steps
_LATER_SHARE = 0.1  # of an action's effect on rewards, below which the env counts as a bandit


def endless_episodes(evidence: Evidence) -> Finding | None:
    """No training episode has ended."""
    if evidence.is_offline:
        raise Skip("an offline run has no training episodes")
    if len(evidence.metric("episode_return")) or not (steps := evidence.count("env_step")):
        return None
    envs, limit = evidence.config.get("env.collector_env_num", 1), evidence.config.get("env.max_evaluator_steps", 0)
    text = f"No training episode ended in {steps:,} steps, which is about {steps // envs:,} in each env."
    if ended := [length for length in evidence.metric("eval_length") if length < limit]:
        if evidence.summary.get("status") != "finished":  # it only has not come that far
            return None
        remedy = f"Evaluation episodes took {max(ended):,.0f} steps, so train for longer, or with fewer envs."
    else:
        limited = {"env.kwargs.max_episode_steps": 10 ** int(np.clip(np.log10(steps / envs / 4), 1, 3))}
        remedy = f"Have step() return terminated or truncated, or add a time limit: {as_flags(limited)}"
    return Finding("endless_episodes", text, remedy)


def actions_do_nothing(evidence: Evidence) -> Finding | None:
    """Other actions give the same observations and rewards."""
    traces = evidence.random
    if _is_frozen(traces) and not np.ptp(np.concatenate([trace.reward for trace in traces])):
        return None  # no effect could be seen here, and other checks say so
    if prediction.follows_actions(traces).any():
        return None
    if all(map(play.Trace.repeats, traces, evidence.random_anew)):
        steps = sum(map(len, evidence.random_anew))
        text = (
            f"From the same seeds, other random actions gave the same observations and rewards at all {steps:,} steps."
        )
    elif not evidence.repeats and (steps := sum(map(len, traces))) >= _FEWEST_STEPS and does_badly(evidence):
        text = f"In {steps:,} random steps, neither observations nor rewards were correlated with the actions."
    else:
        return None
    if evidence.repeats and _has_other_outcomes(evidence):
        return None
    return Finding(
        "actions_do_nothing", text, "Check that step() applies its action, and in the units of action_space."
    )


def uninformative_observations(evidence: Evidence) -> Finding | None:
    """The observation is constant, or does not change within an episode."""
    traces = evidence.random
    if not _is_frozen(traces):
        return None
    is_constant = all(np.array_equal(trace.obs[0], traces[0].obs[0]) for trace in traces)
    if max(map(len, traces)) == 1 and not is_constant:  # a contextual bandit
        return None
    if not _is_frozen(evidence.final):  # random play is only too clumsy to change anything
        return None
    if Lead.of(evidence.final, traces).is_clear and (max(map(len, traces)) == 1 or _is_stateless(evidence)):
        return None  # a bandit, which has no state to show
    steps = f"{sum(map(len, traces)):,} random steps of {len(traces):,} episodes"
    text = f"The observation was the same at all {steps}."
    if not is_constant:
        text = f"The observation differs between episodes, but never changed after reset(), in {steps}."
    return Finding("uninformative_observations", text, FROZEN_REMEDY)


def no_reward(evidence: Evidence) -> Finding | None:
    """Every reward was the same, and so was every return. A constant reward teaches only if episodes vary in length."""
    if evidence.config.get("policy.expert"):
        return None
    returns, health = evidence.metric("episode_return"), evidence.summary.get("health", {})
    if evidence.is_offline:
        if "least_reward" not in health:
            raise Skip("the run did not note its dataset's rewards")
        if health["least_reward"] or health["most_reward"] or not does_badly(evidence):
            return None
        return Finding(
            "no_reward", "Every reward that was drawn from the dataset was 0.", "Check the dataset's rewards."
        )
    if len(returns) and not np.allclose(returns, returns[0], rtol=1e-9, atol=0):
        return None
    if "least_reward" in health and not evidence.config.get("policy.rnd_exploration.weight"):
        least, most = health["least_reward"], health["most_reward"]
    else:
        rewards = np.concatenate([trace.reward for trace in evidence.random])
        least, most = rewards.min(), rewards.max()
    if least < most or not (len(returns) or most == 0) or evidence.count("env_step") < _FEWEST_STEPS:
        return None
    if most and len(returns) < _FEWEST_ROWS and np.ptp(scores_of(evidence.random)):
        return None
    text = f"Every reward in {evidence.count('env_step'):,} steps was {readable(most)}"
    text += f", and every episode returned {readable(returns[0])}." if len(returns) else "."
    return Finding("no_reward", text, no_reward_remedy(evidence.config))


def hidden_state(evidence: Evidence) -> Finding | None:
    """The last few steps predict the next one much better than the present observation does."""
    if evidence.summary.get("status") == "solved":
        return None
    if evidence.envs.description.multi_agent:
        raise Skip("the env has several agents")
    if play.width_of(evidence.envs) > play.MOST_COLUMNS:
        raise Skip(f"an observation has over {play.MOST_COLUMNS} numbers")
    if evidence.policy().policy.state_size:
        raise Skip("the policy is recurrent")
    data = prediction.Samples.of(evidence.random)
    if len(data.targets) < _FEWEST_STEPS:
        raise Skip(f"random play gave under {_FEWEST_STEPS} steps that have a history")
    alone, with_history = prediction.linear_errors(data)
    suspects = (alone > _UNEXPLAINED) & (with_history * _HISTORY_GAIN < alone)
    if suspects.any():  # a run may do well without foreseeing the weather or a price
        suspects &= _depends_on_actions(evidence)
    if not suspects.any():
        return None
    # A history also makes up for a predictor that is too weak, so one observation gets a better one.
    alone[suspects] = np.minimum(alone[suspects], prediction.network_errors(data, suspects))
    _, without_actions = prediction.linear_errors(prediction.Samples.of(evidence.random, earlier_actions=False))
    is_late = without_actions > (alone + with_history) / 2  # most of the gain comes from earlier actions
    suspects &= (alone > np.where(is_late, _UNEXPLAINED_IF_LATE, _UNEXPLAINED)) & (with_history * _HISTORY_GAIN < alone)
    if not suspects.any():
        return None
    worst = int(np.where(suspects, alone - with_history, 0).argmax())
    target = "the reward" if worst == len(alone) - 1 else f"the next change in entry {worst} of the observation"
    remedy = _hidden_state_remedy(evidence, bool(is_late[worst]))
    return Finding(
        "hidden_state",
        f"One observation and the action explain {max(0, 1 - alone[worst]):.0%} of the variance of {target}, but the "
        f"last {prediction.LAGS + 1} explain {1 - with_history[worst]:.0%}, over {len(data.targets):,} random steps.",
        remedy,
    )


def _hidden_state_remedy(evidence: Evidence, is_late: bool) -> str:
    supports_memory = evidence.policy().policy.supports_memory
    if is_late:
        advice = "Actions take effect late, so add the last few actions to the observation"
        memory = as_flags({"policy.model.rnn": "gru", "policy.model.rnn_inputs": "[action]"})
        return f"{advice}, or have the policy remember them: {memory}" if supports_memory else f"{advice}."
    advice = "Add what is missing, such as a velocity, to the observation"
    frames = 4 * (evidence.config.get("env.frame_stack") or 1)
    if not supports_memory:
        return f"{advice}, or stack observations: {as_flags({'env.frame_stack': frames})}"
    memory = as_flags({"policy.model.rnn": "gru"})
    return f"{advice}, or an env.frame_stack of {frames}. For a longer past, give the policy a memory: {memory}"


def short_horizon(evidence: Evidence) -> Finding | None:
    """The discount leaves little of the effect that an action has on later rewards."""
    gamma = evidence.gamma
    if gamma == 1 or evidence.summary.get("status") == "solved" or evidence.config.get("policy.type") == "bc":
        return None
    is_failing = does_badly(evidence)
    if gamma >= USUAL_DISCOUNT and not is_failing:
        return None
    if not evidence.repeats:
        raise Skip("the env ignores its seed, so the effect of one action cannot be measured")
    effects = _effects_of_one_action(evidence)
    later = [each[1:] for each in effects if each[1:].any()]
    total = sum(each.sum() for each in later)
    if len(later) < 3 or total < _LATER_SHARE * sum(each.sum() for each in effects):
        return None
    kept = sum(each @ gamma ** np.arange(1, len(each) + 1) for each in later) / total
    delay = float(np.median([1 + np.flatnonzero(each)[0] for each in later]))
    horizon = 1 / (1 - gamma)
    is_short = horizon < _SHORT_HORIZON and kept < (0.5 if is_failing else 0.25)
    is_late = gamma**delay < (0.1 if is_failing else 0.02)
    if not (is_short or is_late or (is_failing and horizon < 3 * _SHORT_HORIZON and kept < 0.1)):
        return None
    lag = sum(each @ np.arange(1, len(each) + 1) for each in later) / total
    longer = {discount_key(evidence.config): 1 - 10.0 ** -max(2, math.ceil(math.log10(delay)))}
    return Finding(
        "short_horizon",
        f"In {len(later)} pairs of episodes, one other action changed rewards {lag:,.1f} steps later on average. "
        f"The discount of {gamma:g} has a horizon of {horizon:,.1f} steps, and keeps {100 * kept:.2g}% of that effect.",
        f"Raise the discount: {as_flags(longer)}",
    )


def _is_frozen(traces: list[play.Trace]) -> bool:
    """An episode's last observation is left out, since no action is chosen from it."""
    return all((trace.obs[:-1] == trace.obs[0]).all() for trace in traces)


def _has_other_outcomes(evidence: Evidence) -> bool:
    """Whether the trained policy makes a difference that random play does not."""
    return not np.array_equal(scores_of(evidence.final), scores_of(evidence.random[: len(evidence.final)]))


def _is_stateless(evidence: Evidence) -> bool:
    return not evidence.repeats or not any(each[1:].any() for each in _effects_of_one_action(evidence))


def _depends_on_actions(evidence: Evidence) -> Array:
    """For each entry of the observation, and then the reward, whether actions have an effect on it."""
    found = prediction.follows_actions(evidence.random)
    if evidence.repeats:
        for one, other in zip(evidence.random, evidence.random_anew, strict=False):
            steps = min(len(one), len(other))
            found[:-1] |= (one.obs[:steps] != other.obs[:steps]).any(0)
            found[-1] |= (one.reward[:steps] != other.reward[:steps]).any()
    return found


def _effects_of_one_action(evidence: Evidence) -> list[Array]:
    """Replay random episodes with one action changed. Return the size of each change in reward from there on."""
    size, rng, effects = evidence.round_size, np.random.default_rng(0), []
    for number in range(min(len(evidence.random) // size, math.ceil(50 / size))):
        originals = evidence.random[number * size : (number + 1) * size]
        steps = [int(rng.integers(2) * rng.integers(len(trace) // 2 + 1)) for trace in originals]  # often the first
        changed = evidence.play_round(play.with_one_change(steps), number)
        for step, one, other in zip(steps, originals, changed, strict=True):
            gap = np.zeros(max(len(one), len(other)))
            gap[: len(one)] += one.reward
            gap[: len(other)] -= other.reward
            effects.append(np.abs(gap[step:]))
    return effects
