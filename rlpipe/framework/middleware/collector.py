"""Collectors, which step the envs with the policy to gather experience."""

import logging
import math
from abc import ABC, abstractmethod
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch

from rlpipe.compute.tensors import to_tensors
from rlpipe.compute.threads import torch_threads
from rlpipe.config.schema import Config
from rlpipe.data.batch import Batch, holds_tensors, to_arrays
from rlpipe.data.columns import Rollout, count_transitions, with_rows
from rlpipe.data.memory import check_rollout_fits
from rlpipe.data.teams import LateRewards, TeamRollout
from rlpipe.envs.episode import Episode
from rlpipe.envs.factory import configure_manager
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.step import EnvsRestarted, Step
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.hooks import Role
from rlpipe.framework.middleware.base import Seeded
from rlpipe.framework.overlap import Overlap
from rlpipe.framework.runtime import Task
from rlpipe.framework.session.setup import Uses
from rlpipe.policy.actor import Actor
from rlpipe.policy.base import policy_of
from rlpipe.policy.checks import check_actions, check_envs, check_random_actions
from rlpipe.policy.rollouts import PureEnvs, roll_out
from rlpipe.utils.distributed import report_progress, totals
from rlpipe.utils.errors import UsageError
from rlpipe.utils.pacing import Reminder

log = logging.getLogger(__name__)

_SILENT_SECONDS = 30.0
_LONG_EPISODE = 5000  # steps of each env without an episode's end, before the first log line


def _zero_if_absent(values: Any) -> Any:
    if holds_tensors(values):
        return values.where(~values.isnan(), 0)
    return np.where(np.isnan(values), 0, values).astype(np.float32)


class _Collector(Seeded, ABC):
    role = Role.COLLECTOR
    writes = ("trajectories", "finished_episodes", "env_step", "env_episode")
    purpose = "explore"

    def __init__(self, cfg: Config, policy: Actor, env: EnvManager, random_collect_size: int | None = None) -> None:
        self.cfg, self.policy = cfg, policy_of(policy)
        default = self.policy.settings.get("random_collect_size", 0)
        random_steps = default if random_collect_size is None else random_collect_size
        self.uses = Uses(cfg=cfg, policy=self.policy, envs=env, random_steps=random_steps)
        self.envs = configure_manager(env, cfg.env, state=self.policy.sees_state)
        self._actor = policy if isinstance(policy, Actor) else self.policy.collect_mode
        self._needs = self.policy.explores_with if self._actor.explores else ()
        self.reads = ("collect_kwargs",) if self._needs else ()
        if random_collect_size and "random_collect_size" not in self.policy.Settings.model_fields:
            raise UsageError(
                f"{type(self.policy).__name__} learns only from its own actions; remove random_collect_size"
            )
        self._obs: Any = None
        self._has_acted = False
        self._memory: dict[str, Any] = {}
        self._streams: Any = np.zeros(0, np.int64)
        self._on_device = False  # whether experience is kept on the policy's device
        self._keeps_tensors = False  # whether an env's own tensors may stay tensors
        self._reminder = Reminder(_SILENT_SECONDS)
        self._steps_without_end, self._long_episode = 0, _LONG_EPISODE

    def on_start(self, task: Task) -> None:
        check_envs(self.cfg.env, self.policy, self.envs, training=True)

    def __call__(self, ctx: OnlineRLContext) -> None:
        if missing := [name for name in self._needs if name not in ctx.collect_kwargs]:
            raise UsageError(f"ctx.collect_kwargs lacks {missing[0]!r}; add eps_greedy_handler before the collector")
        if self._obs is None:
            self._start_episodes(ctx)
        self._reminder = Reminder(_SILENT_SECONDS)
        spare = self.envs.spare_cores  # after acting, torch's other threads spin on cores that the workers need
        threads = nullcontext() if spare is None else torch_threads(min(torch.get_num_threads(), 1 + spare))
        with threads, self._actor.frozen():
            ctx.trajectories, ctx.finished_episodes = self._collect(ctx)
        self._note_endless_episodes(bool(ctx.finished_episodes))
        steps, episodes = totals(self._steps_taken(ctx.trajectories), len(ctx.finished_episodes))
        ctx.env_step += int(steps)
        ctx.env_episode += int(episodes)

    def state_dict(self) -> dict[str, Any]:
        envs = {} if self._obs is None else self.envs.state_dict()
        memory = {name: to_arrays(value) for name, value in self._memory.items()}
        episodes = {"obs": to_arrays(self._obs), "memory": memory, "streams": to_arrays(self._streams), **envs}
        return {**super().state_dict(), "noise": self._noise.get_state(), **episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if len(state["noise"]) == len(self._noise.get_state()):  # or the run has moved between a CPU and a GPU
            self._noise.set_state(state["noise"])
        if state["obs"] is None:
            return
        if problem := self.envs.replay(state, state["obs"]):
            log.warning("Episodes in progress start anew, so this differs from an uninterrupted run: %s", problem)
        else:
            self._obs, self._streams = self._place(state["obs"]), self._place(state["streams"])
            self._memory = {name: self._place(value) for name, value in state["memory"].items()}

    def close(self) -> None:
        self._obs = None
        self.envs.close()

    @abstractmethod
    def _collect(self, ctx: OnlineRLContext) -> tuple[Batch, list[Episode]]: ...

    @abstractmethod
    def _progress(self) -> str:
        """What a long collection is waiting for."""

    def _steps_taken(self, rollout: Batch) -> int:
        return count_transitions(rollout, self.envs.description.streams)

    def _start_episodes(self, ctx: OnlineRLContext) -> None:
        purpose = f"collect from {ctx.env_step}" if ctx.env_step else "collect"
        obs = self.envs.reset(self.envs.seeds(self.seeds(purpose)), tensors=self._keeps_tensors)
        self._on_device |= holds_tensors(obs)
        self._obs = self._place(obs)
        count = self.envs.num_streams
        self._memory, self._streams = self._actor.first_memory(count), np.zeros(count, np.int64)
        self._cut(list(range(count)), ctx)

    def _note_endless_episodes(self, any_ended: bool) -> None:
        if any_ended:
            self._steps_without_end = 0
        elif self._steps_without_end >= self._long_episode:
            self._long_episode *= 4
            log.info(
                "No training episode has ended in %d steps of each env, so no return is logged. "
                "If they never end, set env.kwargs.max_episode_steps",
                self._steps_without_end,
            )

    @cached_property
    def _noise(self) -> torch.Generator:
        return torch.Generator(self.policy.device).manual_seed(int(self.seeds("noise").generate_state(1)[0]))

    def _place(self, values: Any) -> Any:
        """Move an array or a `Batch` to the policy's device, if experience is stored there."""
        return to_tensors(values, self.policy.device) if self._on_device else values

    def _step(self, ctx: OnlineRLContext) -> tuple[dict[str, Any], dict[int, Episode]]:
        """Step every env once. Return the transitions, and the episodes that ended."""
        report_progress()
        self._steps_without_end += 1
        if self._reminder.due():
            log.info("Collecting for %.0f s: %s", self._reminder.waited, self._progress())
        envs, chosen = self.envs, self._choose(ctx, self._obs)
        while True:
            try:
                step = envs.step(chosen["action"])
                break
            except EnvsRestarted as restart:
                self._cut(rows := envs.streams_of(restart.indices), ctx)
                anew = self._choose(ctx, self._place(restart.obs))
                chosen = dict(with_rows(Batch(chosen), Batch(anew), rows).items())
        if self._on_device:
            step = self._upload(step)
        self._obs, self._memory = step.obs, self._actor.next_memory(chosen, step)
        for name, value in envs.description.inputs(step.next_obs).items():
            chosen["next_" + name] = value
        chosen.update(reward=step.reward, terminated=step.terminated, truncated=step.truncated, stream=self._streams)
        if step.info:
            chosen["info"] = self._place(Batch(step.info).map(_zero_if_absent))
        if step.valid is not None:
            chosen["valid"] = self._place(step.valid)
        return chosen, step.episodes

    def _upload(self, step: Step) -> Step:
        """Move a step to the device, copying each observation once: `next_obs` differs only at episode ends."""
        obs = next_obs = self._place(step.obs)
        if holds_tensors(step.obs):
            next_obs = self._place(step.next_obs)
        elif step.next_obs is not step.obs:
            next_obs = with_rows(obs, step.next_obs, np.flatnonzero(step.terminated | step.truncated))
        reward, terminated, truncated = map(self._place, (step.reward, step.terminated, step.truncated))
        return Step(next_obs, reward, terminated, truncated, obs, step.episodes, step.info, step.valid)

    def _choose(self, ctx: OnlineRLContext, obs: Any) -> dict[str, Any]:
        env = self.envs.description
        inputs = env.inputs(obs) | self._memory
        outputs = self._actor(Batch(inputs | self._exploration(ctx)), self._noise)
        if not self._has_acted:
            self._has_acted = True
            check_actions(self.policy, self.envs, outputs)
        if ctx.env_step < self.uses.random_steps:  # the policy has run all the same, for the other fields it records
            check_random_actions(self.policy, outputs)
            action = env.actions.sample(self.envs.num_streams, self.rng, to_arrays(inputs.get("action_mask")))
            outputs = outputs | {"action": self._place(action)}
        return inputs | outputs

    def _exploration(self, ctx: OnlineRLContext) -> dict[str, Any]:
        return {name: np.asarray(ctx.collect_kwargs[name]) for name in self._needs}

    def _cut(self, envs: list[int], ctx: OnlineRLContext) -> None:
        """Start new trajectories (stream ids) in these rows. Returns bootstrap at the cut, as at truncation."""
        ids = self.seeds(f"streams from {ctx.env_step}").generate_state(len(envs), np.uint64)
        first = self._actor.first_memory(self.envs.num_streams)
        self._memory = {name: with_rows(self._place(x), first[name], envs) for name, x in self._memory.items()}
        streams = to_arrays(self._streams).copy()
        streams[envs] = ids >> 1  # at 63 random bits, no two in a job are alike
        self._streams = self._place(streams)


class StepCollector(_Collector):
    """Collects a rollout of `policy.collect.n_sample` transitions into `ctx.trajectories`, as `[steps, envs, ...]`.

    Actions are random until the run has taken `random_collect_size` env steps.
    """

    _plays_games = False

    def __init__(self, cfg: Config, policy: Actor, env: EnvManager, random_collect_size: int | None = None) -> None:
        super().__init__(cfg, policy, env, random_collect_size)
        self._late_rewards = LateRewards()
        self._uploads_rollouts = False
        self._pure_envs = self.envs if isinstance(self.envs, PureEnvs) else None
        if self._pure_envs:
            self._pure_envs.use_device(self.policy.device)

    @property
    def _steps(self) -> int:
        return math.ceil(self.cfg.policy.collect.n_sample / self.envs.num_envs)

    def on_start(self, task: Task) -> None:
        storage = self.policy.settings.storage
        on_device = storage == "device" and task.has_role(Role.LEARNER)  # messages carry arrays
        # Beside the learner it acts on arrays, since acting on tensors would wait for the updates on their stream.
        self._uploads_rollouts = on_device and bool(task.find(Overlap))
        self._on_device = on_device and not self._uploads_rollouts
        self._keeps_tensors = storage != "host"
        super().on_start(task)
        obs = self.envs.description.observations.zeros(1)[0]
        is_game = self.envs.description.turn_based or self.cfg.games.opponents not in (None, ["self"])
        if is_game and not self._plays_games:
            raise UsageError(f"{self.envs.description.name} has turns or opponents; collect with SelfPlayCollector")
        if self.policy.sees_state and "state" in obs:
            del obs["state"]  # which is not stored for each agent
        check_rollout_fits(self._steps, self.envs.num_streams, obs)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "late_rewards": self._late_rewards.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._late_rewards.load_state_dict(state["late_rewards"])

    def _collect(self, ctx: OnlineRLContext) -> tuple[Batch, list[Episode]]:
        if self._pure_envs and ctx.env_step >= self.uses.random_steps:
            return self._collect_at_once(ctx, self._pure_envs)
        steps, env = self._steps, self.envs.description
        rollout = TeamRollout(steps, env.streams) if env.multi_agent else Rollout(steps)
        ended: list[dict[int, Episode]] = []
        for _ in range(steps):
            step, episodes = self._step(ctx)
            rollout.add(step)
            ended.append(episodes)
        batch = rollout.batch
        if env.multi_agent:
            self._late_rewards.credit(batch, ended, env.streams)
        if self._uploads_rollouts:
            batch = to_tensors(batch, self.policy.device)
        return batch, [episode for each in ended for episode in each.values()] + self.envs.fetch_episodes()

    def _collect_at_once(self, ctx: OnlineRLContext, envs: PureEnvs) -> tuple[Batch, list[Episode]]:
        report_progress()
        steps = self._steps
        self._steps_without_end += steps
        rollout = roll_out(self._actor, envs, steps, self._obs, self._memory, self._exploration(ctx), self._noise)
        batch = rollout.steps
        if not self._has_acted:
            self._has_acted = True
            check_actions(self.policy, self.envs, dict(batch[0].items()))
        batch.stream = to_arrays(self._streams)[None].repeat(steps, 0)
        if "info" in batch:
            batch.info = batch.info.map(_zero_if_absent)
        place = self._place if self._on_device else to_arrays
        self._obs, self._memory = place(rollout.obs), {name: place(each) for name, each in rollout.memory.items()}
        batch = to_tensors(batch, self.policy.device) if self._uploads_rollouts else place(batch)
        return batch, [episode for _, episode in rollout.episodes]

    def _progress(self) -> str:
        return f"a rollout takes {self._steps} steps of each env (policy.collect.n_sample)"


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
        if self.envs.description.multi_agent:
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

    def _progress(self) -> str:
        return (
            f"{len(self._whole)} of {self.cfg.policy.collect.n_episode} episodes have ended, and the longest under way "
            f"has {self._ages.max()} steps. If they never end, set env.kwargs.max_episode_steps"
        )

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
