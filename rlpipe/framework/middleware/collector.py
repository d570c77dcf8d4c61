"""Collectors, which step the envs with the policy to gather experience."""

import logging
from abc import ABC, abstractmethod
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from rlpipe.compute.tensors import CPU, to_tensors
from rlpipe.compute.threads import torch_threads
from rlpipe.data.batch import Batch, holds_tensors, to_arrays, tree_map
from rlpipe.data.buffer.storage import Storage
from rlpipe.data.columns import Rollout, count_transitions, put
from rlpipe.data.memory import check_replay_fits, check_rollout_fits
from rlpipe.envs.episode import Episode
from rlpipe.envs.images import warn_of_unscaled_images
from rlpipe.envs.managers.base import EnvManager, EnvsRestarted, Step
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.statistics import refuse_running_statistics, warn_of_running_statistics
from rlpipe.envs.teams.actions import TEAM
from rlpipe.envs.trial import check_info_keys
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Config, Random
from rlpipe.framework.middleware.placement import stores_on_device
from rlpipe.framework.runtime import Task
from rlpipe.framework.scheduler import Role
from rlpipe.policy.actor import Actor
from rlpipe.policy.base import Policy, label, policy_of
from rlpipe.policy.checks import check_env
from rlpipe.policy.lagging import acting_copy
from rlpipe.policy.protocols import action_problem
from rlpipe.utils.distributed import pulse, totals
from rlpipe.utils.errors import UsageError
from rlpipe.utils.seeding import integer_seeds

log = logging.getLogger(__name__)


def as_manager(envs: object) -> EnvManager:
    if not isinstance(envs, EnvManager):
        raise UsageError(f"Expected an env manager, such as SerialEnvManager([make_env] * 8), but got {envs!r}")
    return envs


def check_fit(cfg: Config, policy: Policy[Any], envs: EnvManager) -> None:
    """Apply the config's env settings to `envs`, and check that the policy fits their spaces."""
    settings = EnvSettings.parse(cfg.env, "env")
    envs.configure(settings)
    if not settings.compat_0_1:
        refuse_running_statistics(envs.description)
    envs.description.settle_channel_axis(settings.channel_axis, partial(check_env, policy))
    check_info_keys(envs)


def _with_rows(old: Any, new: Any, rows: Any) -> Any:
    """A copy of `old`, an array or a `Batch`, with these rows of `new`."""
    mixed = tree_map(lambda each: each.clone() if holds_tensors(each) else each.copy(), old)
    tree_map(lambda into, source: put(into, np.asarray(rows), source[rows]), mixed, new)
    return mixed


def _zero_if_absent(values: Any) -> Any:
    return (
        values.where(~values.isnan(), 0)
        if holds_tensors(values)
        else np.where(np.isnan(values), 0, values).astype(np.float32)
    )


class _Collector(Random, ABC):
    role = Role.COLLECTOR
    writes = ("trajectories", "finished_episodes", "env_step", "env_episode")
    purpose = "explore"

    def __init__(self, cfg: Config, policy: Actor, env: EnvManager, random_collect_size: int | None = None) -> None:
        super().__init__(cfg)
        self.policy, self.envs = policy_of(policy), as_manager(env)
        self._actor = policy if isinstance(policy, Actor) else self.policy.collect_mode
        self._needs = self.policy.explores_with if self._actor.explores else ()
        self.reads = ("collect_kwargs",) if self._needs else ()
        if random_collect_size and "random_collect_size" not in self.policy.Settings.model_fields:
            raise UsageError(f"{label(type(self.policy))} learns only from its own actions; remove random_collect_size")
        default = getattr(self.policy.settings, "random_collect_size", 0)
        self.random_collect_size: int = default if random_collect_size is None else random_collect_size
        self._obs: Any = None
        self._has_acted = False
        self._memory: dict[str, Any] = {}
        self._streams: Any = np.zeros(0, np.int64)
        self._on_device = False
        self.envs.may_mark_rows, self.envs.reads_state = True, self.policy.sees_state

    def on_start(self, task: Task) -> None:
        check_fit(self.cfg, self.policy, self.envs)
        if self.policy.sees_state and not getattr(self.envs.description, "reads_state", True):
            raise UsageError("These envs have started without their state(); make the collector before using them")
        warn_of_running_statistics(self.envs.description)
        warn_of_unscaled_images(self.envs.description, self.cfg.policy.model.get("normalize_obs", False))
        for stage in () if self._on_device and self.policy.device != CPU else task.active():
            for written in getattr(stage.middleware, "writes", None) or ():
                if isinstance(written, Storage):
                    check_replay_fits(written.capacity, self.envs.description.observations.zeros(1)[0])

    def __call__(self, ctx: OnlineRLContext) -> None:
        if missing := [name for name in self._needs if name not in ctx.collect_kwargs]:
            raise UsageError(f"ctx.collect_kwargs lacks {missing[0]!r}; add eps_greedy_handler before the collector")
        if self._obs is None:
            self._start_episodes(ctx)
        spare = self.envs.spare_cores  # after acting, torch's other threads spin on cores that the workers need
        threads = nullcontext() if spare is None else torch_threads(min(torch.get_num_threads(), 1 + spare))
        with threads, acting_copy(self.policy).compute_backend.undisturbed():
            ctx.trajectories, ctx.finished_episodes = self._collect(ctx)
        collected = count_transitions(ctx.trajectories, self.envs.description.streams)
        steps, episodes = totals(collected, len(ctx.finished_episodes))
        ctx.env_step += int(steps)
        ctx.env_episode += int(episodes)

    def state_dict(self) -> dict[str, Any]:
        envs = None if self._obs is None else self.envs.state_dict()
        memory = {name: to_arrays(value) for name, value in self._memory.items()}
        episodes = {"obs": to_arrays(self._obs), "memory": memory, "streams": to_arrays(self._streams), "envs": envs}
        episodes["manager"] = None if self._obs is None else self.envs.own_state(envs)
        return {**super().state_dict(), "noise": self._noise.get_state(), **episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if len(state["noise"]) == len(self._noise.get_state()):  # or the run has moved between a CPU and a GPU
            self._noise.set_state(state["noise"])
        if state["obs"] is None:
            return
        if problem := self.envs.replay(state["envs"], state["obs"], state["manager"]):
            log.warning("Episodes in progress start anew, so this differs from an uninterrupted run: %s", problem)
        else:
            self._obs, self._streams = self._place(state["obs"]), self._place(state["streams"])
            self._memory = {name: self._place(value) for name, value in state["memory"].items()}

    def close(self) -> None:
        self._obs = None
        self.envs.close()

    @abstractmethod
    def _collect(self, ctx: OnlineRLContext) -> tuple[Batch, list[Episode]]: ...

    def _start_episodes(self, ctx: OnlineRLContext) -> None:
        purpose = f"collect from {ctx.env_step}" if ctx.env_step else "collect"
        obs = self.envs.reset(self.envs.seeds(self.seeds(purpose)))
        self._on_device |= holds_tensors(obs)
        self._obs = self._place(obs)
        count = self.envs.num_streams
        self._memory, self._streams = self._actor.first_memory(count), np.zeros(count, np.int64)
        self._cut(list(range(count)), ctx)

    @cached_property
    def _noise(self) -> torch.Generator:
        return torch.Generator(self.policy.device).manual_seed(integer_seeds(self.seeds("noise"), 1)[0])

    def _place(self, values: Any) -> Any:
        """Move an array or a `Batch` to the policy's device, if experience is stored there."""
        return to_tensors(values, self.policy.device) if self._on_device else values

    def _step(self, ctx: OnlineRLContext) -> tuple[dict[str, Any], dict[int, Episode]]:
        """Step every env once. Return the transitions, and the episodes that ended."""
        pulse.beats += 1
        acting_copy(self.policy)  # which raises on a second thread whose run has failed
        envs, chosen = self.envs, self._choose(ctx, self._obs)
        while True:
            try:
                step = envs.step(chosen["action"])
                break
            except EnvsRestarted as restart:
                self._cut(rows := envs.streams_of(restart.indices), ctx)
                anew = self._choose(ctx, self._place(restart.obs))
                chosen = dict(_with_rows(Batch(chosen), Batch(anew), rows).items())
        if self._on_device:
            step = self._upload(step)
        self._obs, self._memory = step.obs, self._actor.next_memory(chosen, step.terminated, step.truncated)
        for name, value in envs.description.inputs(step.next_obs).items():
            chosen["next_" + name] = value
        chosen.update(reward=step.reward, terminated=step.terminated, truncated=step.truncated, stream=self._streams)
        if envs.info_keys:
            chosen["info"] = self._place(envs.info.map(_zero_if_absent))
        if envs.valid is not None:
            chosen["valid"] = self._place(envs.valid)
        return chosen, step.episodes

    def _upload(self, step: Step) -> Step:
        """Move a step to the device, copying each observation once: `next_obs` differs only at episode ends."""
        obs = next_obs = self._place(step.obs)
        if holds_tensors(step.obs):
            next_obs = self._place(step.next_obs)
        elif step.next_obs is not step.obs:
            next_obs = _with_rows(obs, step.next_obs, np.flatnonzero(step.terminated | step.truncated))
        reward, terminated, truncated = map(self._place, (step.reward, step.terminated, step.truncated))
        return Step(next_obs, reward, terminated, truncated, obs, step.episodes)

    def _choose(self, ctx: OnlineRLContext, obs: Any) -> dict[str, Any]:
        env = self.envs.description
        inputs = env.inputs(obs) | self._memory
        if ctx.env_step < self.random_collect_size:
            action = env.actions.sample(self.envs.num_streams, self.rng, to_arrays(inputs.get("action_mask")))
            return inputs | {"action": self._place(action)}
        knobs = {name: np.asarray(ctx.collect_kwargs[name]) for name in self._needs}
        outputs = self._actor(Batch(inputs | knobs), self._noise)
        if not self._has_acted:
            self._has_acted = True
            tensors = dict(to_tensors(Batch(outputs), CPU).items())
            if problem := action_problem(tensors, self.envs.num_streams, env):
                raise UsageError(f"{type(self.policy).__name__}.explore does not suit {env.name}: {problem}")
        return inputs | outputs

    def _cut(self, envs: list[int], ctx: OnlineRLContext) -> None:
        """Start new trajectories (stream ids) for these envs. Returns bootstrap at the cut, as at truncation."""
        ids = self.seeds(f"streams from {ctx.env_step}").generate_state(len(envs), np.uint64)
        first = self._actor.first_memory(self.envs.num_streams)
        self._memory = {name: _with_rows(self._place(x), first[name], envs) for name, x in self._memory.items()}
        streams = to_arrays(self._streams).copy()
        streams[envs] = ids >> 1  # at 63 random bits, no two in a job are alike
        self._streams = self._place(streams)


class StepCollector(_Collector):
    """Collects a rollout of `policy.collect.n_sample` transitions into `ctx.trajectories`, as `[steps, envs, ...]`.

    Actions are random until the run has taken `random_collect_size` env steps.
    """

    @property
    def _steps(self) -> int:
        return int(-(-self.cfg.policy.collect.n_sample // self.envs.num_envs))

    def on_start(self, task: Task) -> None:
        self._on_device = stores_on_device(task, self.policy)
        self.envs.may_give_tensors = self.policy.settings.storage != "host"
        super().on_start(task)
        check_rollout_fits(self._steps, self.envs.num_streams, self.envs.description.observations.zeros(1)[0])

    def _collect(self, ctx: OnlineRLContext) -> tuple[Batch, list[Episode]]:
        rollout = Rollout(steps := self._steps)
        episodes: list[Episode] = []
        for _ in range(steps):
            step, ended = self._step(ctx)
            rollout.add(step)
            episodes += ended.values()
        return rollout.batch, episodes + self.envs.catch_up()


class EpisodeCollector(_Collector):
    """Collects `policy.collect.n_episode` whole episodes into `ctx.trajectories`, end to end as `[steps, 1, ...]`.

    Episodes that are under way, or finished beyond that number, are kept for the next call. So nothing is lost,
    and long episodes are as likely to be delivered as short ones.
    """

    def __init__(self, cfg: Config, policy: Actor, env: EnvManager, random_collect_size: int | None = None) -> None:
        super().__init__(cfg, policy, env, random_collect_size)
        self._recent: list[Batch] = []  # steps of all envs, back to the start of the oldest running episode
        self._ages = np.zeros(self.envs.num_envs, np.int64)
        self._whole: list[tuple[Batch, Episode | None]] = []

    def on_start(self, task: Task) -> None:
        super().on_start(task)
        if self.envs.description.actions.kind == TEAM:
            raise UsageError("EpisodeCollector is for a single agent; use StepCollector")

    def _collect(self, ctx: OnlineRLContext) -> tuple[Batch, list[Episode]]:
        count = self.cfg.policy.collect.n_episode
        while len(self._whole) < count:
            fields, episodes = self._step(ctx)
            valid, step = fields.pop("valid", True), Batch(fields)
            self._recent.append(step)
            self._ages += valid
            for env in np.flatnonzero((step.terminated | step.truncated) & valid).tolist():
                self._set_aside(env, episodes.get(env))
            del self._recent[: len(self._recent) - self._ages.max()]
        delivered, self._whole = self._whole[:count], self._whole[count:]
        return Batch.concatenate([steps for steps, _ in delivered]), [episode for _, episode in delivered if episode]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "recent": self._recent, "ages": self._ages, "whole": self._whole}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._whole = state["whole"]
        if len(state["ages"]) == len(self._ages):
            self._recent, self._ages = state["recent"], state["ages"]

    def _cut(self, envs: list[int], ctx: OnlineRLContext) -> None:
        super()._cut(envs, ctx)
        for env in envs:
            if self._ages[env]:
                self._set_aside(env, None)
                self._whole[-1][0].truncated[-1] = True

    def _set_aside(self, env: int, episode: Episode | None) -> None:
        self._whole.append((Batch.stack([each[env : env + 1] for each in self._recent[-self._ages[env] :]]), episode))
        self._ages[env] = 0
