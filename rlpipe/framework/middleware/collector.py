"""Acting in envs and recording what happens."""

import logging
from abc import ABC, abstractmethod
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from rlpipe.compute.tensors import CPU, to_tensors
from rlpipe.compute.threads import torch_threads
from rlpipe.data.batch import Batch, tree_map
from rlpipe.data.buffer.storage import Storage
from rlpipe.data.memory import check_replay_fits, check_rollout_fits
from rlpipe.envs.images import warn_of_unscaled_images
from rlpipe.envs.managers.base import EnvManager, EnvsRestarted
from rlpipe.envs.managers.player import Episode
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.statistics import refuse_running_statistics, warn_of_running_statistics
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Config, Random
from rlpipe.framework.runtime import Task
from rlpipe.framework.scheduler import Role
from rlpipe.policy.actor import Actor
from rlpipe.policy.base import Policy, label, policy_of
from rlpipe.policy.checks import check_env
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
    """Have the envs draw seeds and read images as the config says, and refuse a policy that cannot act in them."""
    settings = EnvSettings.parse(cfg.env, "env")
    envs.seed_bits = settings.seed_bits
    if not settings.compat_0_1:
        refuse_running_statistics(envs.description)
    envs.description.settle_channel_axis(settings.channel_axis, partial(check_env, policy))


def _with_rows(old: Batch, new: Batch, rows: list[int]) -> dict[str, Any]:
    mixed = old.map(np.copy)
    tree_map(lambda into, source: into.__setitem__(rows, source[rows]), mixed, new)
    return dict(mixed.items())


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
        self._memory = self._actor.first_memory(self.envs.num_envs)
        self._streams = np.zeros(self.envs.num_envs, np.int64)

    def on_start(self, task: Task) -> None:
        check_fit(self.cfg, self.policy, self.envs)
        warn_of_running_statistics(self.envs.description)
        warn_of_unscaled_images(self.envs.description, self.cfg.policy.model.get("normalize_obs", False))
        for stage in task.active():  # of this node, which need not hold the learner's buffer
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
        with threads, self.policy.compute_backend.undisturbed():
            ctx.trajectories, ctx.finished_episodes = self._collect(ctx)
        steps, episodes = totals(ctx.trajectories.reward.size, len(ctx.finished_episodes))
        ctx.env_step += int(steps)
        ctx.env_episode += int(episodes)

    def state_dict(self) -> dict[str, Any]:
        envs = None if self._obs is None else self.envs.state_dict()
        episodes = {"obs": self._obs, "memory": self._memory, "streams": self._streams, "envs": envs}
        return {**super().state_dict(), "noise": self._noise.get_state(), **episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._noise.set_state(state["noise"])
        if state["obs"] is None:
            return
        if problem := self.envs.replay(state["envs"], state["obs"]):
            log.warning("The episodes under way start anew, so this differs from an unbroken run: %s", problem)
        else:
            self._obs, self._memory, self._streams = state["obs"], state["memory"], state["streams"]

    def close(self) -> None:
        self._obs = None
        self.envs.close()

    @abstractmethod
    def _collect(self, ctx: OnlineRLContext) -> tuple[Batch, list[Episode]]: ...

    def _start_episodes(self, ctx: OnlineRLContext) -> None:
        purpose = f"collect from {ctx.env_step}" if ctx.env_step else "collect"
        self._obs = self.envs.reset(self.envs.seeds(self.seeds(purpose)))
        self._cut(list(range(self.envs.num_envs)), ctx)

    @cached_property
    def _noise(self) -> torch.Generator:
        return torch.Generator().manual_seed(integer_seeds(self.seeds("noise"), 1)[0])

    def _step(self, ctx: OnlineRLContext) -> tuple[Batch, dict[int, Episode]]:
        """One transition of every env."""
        pulse.beats += 1
        chosen = self._choose(ctx, self._obs)
        while True:
            try:
                step = self.envs.step(chosen["action"])
                break
            except EnvsRestarted as restart:
                self._cut(restart.indices, ctx)
                chosen = _with_rows(Batch(chosen), Batch(self._choose(ctx, restart.obs)), restart.indices)
        self._obs, self._memory = step.obs, self._actor.next_memory(chosen, step.terminated, step.truncated)
        for name, value in self.envs.description.inputs(step.next_obs).items():
            chosen["next_" + name] = value
        chosen.update(reward=step.reward, terminated=step.terminated, truncated=step.truncated, stream=self._streams)
        return Batch(chosen), step.episodes

    def _choose(self, ctx: OnlineRLContext, obs: Any) -> dict[str, Any]:
        env = self.envs.description
        inputs = env.inputs(obs) | self._memory
        if ctx.env_step < self.random_collect_size:
            return inputs | {"action": env.actions.sample(self.envs.num_envs, self.rng, inputs.get("action_mask"))}
        knobs = {name: np.asarray(ctx.collect_kwargs[name]) for name in self._needs}
        outputs = self._actor(Batch(inputs | knobs), self._noise)
        if not self._has_acted:
            self._has_acted = True
            if problem := action_problem(dict(to_tensors(Batch(outputs), CPU).items()), self.envs.num_envs, env):
                raise UsageError(f"{type(self.policy).__name__}.explore does not suit {env.name}: {problem}")
        return inputs | outputs

    def _cut(self, envs: list[int], ctx: OnlineRLContext) -> None:
        """Give these envs new streams. Returns bootstrap where a stream ends, as they do at a time limit."""
        ids = self.seeds(f"streams from {ctx.env_step}").generate_state(len(envs), np.uint64)
        self._memory = _with_rows(Batch(self._memory), Batch(self._actor.first_memory(self.envs.num_envs)), envs)
        self._streams = self._streams.copy()
        self._streams[envs] = ids >> 1  # at 63 random bits, no two in a job are alike


class StepCollector(_Collector):
    """Collects `policy.collect.n_sample` transitions into `ctx.trajectories`, as `[steps, envs, ...]`."""

    @property
    def _steps(self) -> int:
        return int(-(-self.setting("collect.n_sample", self.policy) // self.envs.num_envs))

    def on_start(self, task: Task) -> None:
        super().on_start(task)
        check_rollout_fits(self._steps, self.envs.num_envs, self.envs.description.observations.zeros(1)[0])

    def _collect(self, ctx: OnlineRLContext) -> tuple[Batch, list[Episode]]:
        steps, episodes = zip(*(self._step(ctx) for _ in range(self._steps)), strict=True)
        return Batch.stack(steps), [episode for ended in episodes for episode in ended.values()]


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

    def _collect(self, ctx: OnlineRLContext) -> tuple[Batch, list[Episode]]:
        count = self.setting("collect.n_episode", self.policy)
        while len(self._whole) < count:
            step, episodes = self._step(ctx)
            self._recent.append(step)
            self._ages += 1
            for env in np.flatnonzero(step.terminated | step.truncated).tolist():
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
