"""Recording a policy's episodes as a Minari dataset."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from torch import nn

from rlpipe.data.batch import Batch
from rlpipe.data.datasets.minari import check_vacant, write_dataset
from rlpipe.envs.atari import is_atari
from rlpipe.envs.factory import in_this_process, make_env
from rlpipe.envs.managers.base import SEED_BITS
from rlpipe.envs.managers.runner import EnvRunner
from rlpipe.envs.options import options_of
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.spaces import masks, records
from rlpipe.envs.spaces.checks import Misfit
from rlpipe.framework.session.display import Progress, log_to_stderr
from rlpipe.policy.functions import FunctionPolicy, PolicyFunction
from rlpipe.run.folder import Run
from rlpipe.tools.evaluate import check_counts, open_policy
from rlpipe.tools.overrides import with_env_overrides
from rlpipe.tools.trained import TrainedPolicy
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.global_rng import keeping_global_generators
from rlpipe.utils.numbers import readable
from rlpipe.utils.plain import as_data
from rlpipe.utils.seal import sealed
from rlpipe.utils.secrets import redacted
from rlpipe.utils.seeding import integer_seeds, seed_global_generators, seed_sequence
from rlpipe.utils.settings import Rule
from rlpipe.utils.signals import StopRequest
from rlpipe.utils.variables import as_written

log = logging.getLogger(__name__)


@keeping_global_generators()
def collect(
    run: str | os.PathLike[str] | Run | PolicyFunction | None = None,
    *,
    dataset: str,
    episodes: int = 100,
    epsilon: float = 0.0,
    sample: bool = False,
    env: str | Callable[..., Any] | None = None,
    checkpoint: str | None = None,
    seed: int = 0,
    overrides: Mapping[str, Any] | None = None,
    model: nn.Module | None = None,
    trust: bool = False,
) -> Path:
    """Record episodes as the new Minari dataset `dataset`, with a run's policy or, without a run, random actions.

    `run` may also be a function from an observation to an action, as in `evaluate`.
    Actions are greedy, or with `sample` drawn as in training. Each is replaced by a random one with probability
    `epsilon`. The other arguments are those of `evaluate`. Returns the dataset's folder.
    """
    check_counts(episodes, seed)
    if not (isinstance(epsilon, int | float) and 0 <= epsilon <= 1):
        raise UsageError(f"epsilon is {epsilon!r}, but it should be a probability from 0 to 1")
    if run is None and (env is None or sample or checkpoint or model or epsilon not in (0, 1)):
        raise UsageError("Give a RUN whose policy to record, or only --env to record random play")
    check_vacant(dataset)
    stop = StopRequest()
    with log_to_stderr(), stop.listening("Stopping; no dataset is written."):
        if run is None:
            trained, settings = None, EnvSettings.parse(with_env_overrides({"env_id": env}, overrides or {}), "env")
        else:
            trained, settings = open_policy(run, env, overrides or {}, trust, seed, checkpoint=checkpoint, model=model)
        if sample and isinstance(trained, FunctionPolicy):
            raise UsageError(f"{trained.name} is a function, so there is nothing to sample from; use epsilon")
        settings = in_this_process(settings).model_copy(update={"is_train": False})
        seed_global_generators(seed)
        with closing(EnvRunner(partial(make_env, settings), options_of(settings))) as runner:
            recorder = _Recorder(runner, settings, trained, epsilon, sample, seed, stop)
            spaces = recorder.env.observation_space, recorder.env.action_space
            task = as_data({"env": settings.model_dump(include=set(EnvSettings.keys_with(Rule.RECORDED)))})["env"]
            spec = None if is_atari(settings) or settings.obs_keys else runner.env.spec  # it would not make this env
            task, spec = sealed(redacted(task)), spec and _shared_spec(spec)
            about = "random play" if trained is None else f"{_name(trained)} with epsilon {epsilon}"
            folder = write_dataset(dataset, recorder.play(episodes), spaces, task, spec, f"rlpipe recorded {about}.")
        mean_return = readable(recorder.total_reward / episodes)
        log.info("Recorded %d episodes, with %d steps and mean return %s", episodes, recorder.steps, mean_return)
    return folder


def _name(policy: TrainedPolicy | FunctionPolicy) -> str:
    return policy.name if isinstance(policy, FunctionPolicy) else type(policy.policy).__name__


def _shared_spec(spec: EnvSpec) -> EnvSpec:
    """A copy of an env's spec for a dataset, with its arguments and those of its wrappers redacted."""
    wrappers = tuple(replace(each, kwargs=redacted(as_written(each.kwargs))) for each in spec.additional_wrappers)
    return replace(spec, kwargs=redacted(as_written(spec.kwargs)), additional_wrappers=wrappers)


class _Recorder:
    def __init__(
        self,
        runner: EnvRunner,
        settings: EnvSettings,
        policy: TrainedPolicy | FunctionPolicy | None,
        epsilon: float,
        sample: bool,
        seed: int,
        stop: StopRequest,
    ) -> None:
        trained = policy if isinstance(policy, TrainedPolicy) else None
        self._function = policy if isinstance(policy, FunctionPolicy) else None
        self._runner, self._settings, self._trained, self._sample = runner, settings, trained, sample
        self._epsilon, self._stop = 1.0 if policy is None else epsilon, stop
        self._seeds, actions = seed_sequence(seed, "collect a dataset").spawn(2)
        self._rng = np.random.default_rng(actions)
        self.env = runner.probe()
        if self.env.multi_agent:
            raise UsageError(f"{self.env.name} has several agents, and a Minari dataset holds one; choose another env")
        runner.adopt(self.env)
        if trained:
            trained.env.adapt(self.env, "The policy")
        self.steps, self.total_reward = 0, 0.0

    def play(self, count: int) -> Iterator[dict[str, Any]]:
        with Progress(0, count, unit="episode") as progress:
            for number, seed in enumerate(integer_seeds(self._seeds, count, SEED_BITS), 1):
                episode = self._episode(seed)
                yield episode
                self.steps += len(episode["rewards"])
                self.total_reward += episode["rewards"].sum()
                progress.update(number, {"episode_return": self.total_reward / number})

    def _episode(self, seed: int) -> dict[str, Any]:
        env, runner = self.env, self._runner
        memory = self._trained._first_memory() if self._trained else {}
        rows, actions, rewards = [], [], list[float]()
        terminated = truncated = False
        try:
            rows.append(self._as_row(runner.reset(seed), False))
            while not (terminated or truncated):
                self._stop.abandon_wait()
                action, chosen = self._choose(rows[-1], memory)
                actions.append(action)
                obs, reward, terminated, truncated, _ = runner.step(actions[-1][0].copy())
                rows.append(self._as_row(obs, terminated))
                rewards.append(reward)
                if memory and self._trained:
                    step = chosen["next_state"], chosen["action"], np.array([reward])
                    memory = {"state": self._trained.policy.state_after(*step)}
                if not (terminated or truncated) and len(rewards) == self._settings.max_evaluator_steps:
                    log.warning("An episode was cut after %d steps, which is env.max_evaluator_steps", len(rewards))
                    truncated = True
        except Misfit as misfit:
            raise RunError(misfit.report(env.name, len(actions))) from None
        stacked = np.concatenate(rows)
        observations = stacked["0"] if env.mask_in_info else stacked
        last = np.arange(len(rewards)) == len(rewards) - 1
        return {
            "seed": seed,
            "observations": records.unpack(env.observation_space, observations),
            "actions": records.unpack(env.action_space, np.concatenate(actions)),
            "rewards": np.array(rewards),
            "terminations": last & terminated,
            "truncations": last & truncated,
            "infos": {masks.KEY: stacked["1"]} if env.mask_in_info else {},
        }

    def _as_row(self, obs: Any, terminated: bool) -> records.Array:
        row = np.empty(1, self.env.record_type)
        row[0] = obs
        self.env.check_values(row, np.array([terminated]))
        return row

    def _choose(self, row: records.Array, memory: dict[str, Any]) -> tuple[records.Array, dict[str, Any]]:
        """The env's action, and the policy's outputs with the action that is taken."""
        inputs = Batch(self.env.inputs(self.env.encode(row)) | memory)
        own = self._function.actions(self.env, row) if self._function else None
        chosen = self._trained._choose(inputs, self._sample) if self._trained else {}
        if self._rng.random() < self._epsilon:
            chosen["action"] = self.env.actions.sample(1, self._rng, inputs.get("action_mask"))
        elif own is not None:
            return own, {}
        return self.env.actions.decode(chosen["action"]), chosen
