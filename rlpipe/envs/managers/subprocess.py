"""The env manager whose envs run in worker processes."""

import logging
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from rlpipe.envs.attributes import Request
from rlpipe.envs.managers.base import SEED_BITS, EnvManager
from rlpipe.envs.managers.group import check_factories
from rlpipe.envs.managers.process import WorkerLost, WorkerProcess, end_all
from rlpipe.envs.managers.runner import EnvFactory
from rlpipe.envs.managers.step import EnvsRestarted, Step, join_steps
from rlpipe.envs.options import EnvOptions
from rlpipe.envs.settings import ManagerSettings
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.machine import usable_cores
from rlpipe.utils.seeding import integer_seeds, seed_sequence

log = logging.getLogger(__name__)

_GRACE, _GRACE_AFTER_FAILURE = 10.0, 1.0  # seconds in which workers may close their envs

Share = range  # the indices of one worker's envs


class SubprocessEnvManager(EnvManager):
    """Steps its envs in worker processes: for envs that are slow, or that may crash or hang.

    It takes the arguments of `SerialEnvManager`, and gives the same trajectories. The functions are sent to
    the workers with cloudpickle, so lambdas work.
    """

    def __init__(
        self,
        env_fn: Sequence[EnvFactory],
        cfg: ManagerSettings | Mapping[str, Any] | None = None,
        *,
        options: EnvOptions | None = None,
    ) -> None:
        if os.name != "posix":
            raise UsageError("Subprocess envs need Linux or macOS; set env.manager.type to base or vector")
        self._factories = check_factories(env_fn)
        self.settings = ManagerSettings.parse(cfg, "env.manager")
        super().__init__(len(env_fn), options)
        count = min(self.num_envs, self.settings.workers or usable_cores())
        self.spare_cores = max(0, usable_cores() - count)
        self._shares = [Share(*edges) for edges in pairwise(self.num_envs * i // count for i in range(count + 1))]
        self._workers: dict[Share, WorkerProcess] = {}
        self._seeds: Sequence[int] = ()
        self._obs: dict[Share, Any] = {}  # each worker's current observations
        self._stepped: dict[Share, Step] = {}  # finished steps, held until restarted envs have stepped too
        self._restarted: set[Share] = set()  # workers whose new episodes the next `step` has to announce
        self._restarts = 0
        weakref.finalize(self, _end, self._workers, _GRACE)

    def ask_runners(self, method: str, arguments: Sequence[tuple[Any, ...]] | None = None) -> list[Any]:
        given = arguments or [()] * self.num_envs
        answers: dict[Share, Any] = {}
        with self._closing_on_failure():
            self._start(self._shares, self.description)
            while due := [share for share in self._shares if share not in answers]:
                answered, failures = self._exchange(due, "ask", lambda share: (method, _part(given, share)))
                answers.update(answered)
                self._restart(failures)
        return [answer for share in self._shares for answer in answers[share]]

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        for share in self._restarted:  # the caller still holds observations of the episodes that were lost
            state["envs"][share.start : share.stop] = [None] * len(share)
        return state

    def close(self) -> None:
        self._seeds, self._obs, self._stepped, self._restarted = (), {}, {}, set()
        _end(self._workers, _GRACE)

    def _describe(self) -> EnvDescription:
        with self._closing_on_failure():
            self._start(self._shares[:1], None)
            worker = self._workers[self._shares[0]]
            worker.request("describe")
            description: EnvDescription = worker.reply(self.settings.reset_timeout, "reset_timeout")
            return description

    def _reset(self, seeds: Sequence[int], tensors: bool) -> Any:
        self._seeds, self._stepped = list(seeds), {}
        with self._closing_on_failure():
            self._restart(self._reset_shares(self._shares, self._seeds))
        self._restarted.clear()
        return np.concatenate([self._obs[share] for share in self._shares])

    def _step(self, actions: Array) -> Step:
        if not self._workers:
            raise UsageError("The envs have not started; call reset before step")
        due = [share for share in self._shares if share not in self._stepped and share not in self._restarted]
        with self._closing_on_failure():
            steps, failures = self._exchange(due, "step", lambda share: (_part(actions, share),))
            self._stepped.update(steps)
            self._restart(failures)
        if self._restarted:
            self.raw_obs = np.concatenate([self._obs[share] for share in self._shares])
            obs = self._encode(self.raw_obs)
            restarted = sorted(index for share in self._restarted for index in share)
            self._restarted.clear()
            self._tally.clear(restarted)
            raise EnvsRestarted(restarted, self._start_stacks(obs, restarted))
        parts = [self._stepped.pop(share) for share in self._shares]
        self._obs = {share: step.obs for share, step in zip(self._shares, parts, strict=True)}
        return join_steps(parts)

    def _replay(self, histories: list[Any] | None, obs: Any, changes: list[Request]) -> str | None:
        problem = super()._replay(histories, obs, changes)
        self._restarted.clear()  # a worker that was restarted meanwhile has replayed its episodes too
        return problem

    def _exchange(
        self, shares: list[Share], method: str, arguments: Callable[[Share], tuple[Any, ...]]
    ) -> tuple[dict[Share, Any], dict[Share, RunError]]:
        """Call a `Group` method in these workers, in parallel. Failures are returned while restarts remain."""
        setting = "step_timeout" if method == "step" else "reset_timeout"
        for share in shares:
            self._workers[share].request(method, *arguments(share))
        results, failures = {}, {}
        for share in shares:
            try:
                results[share] = self._workers[share].reply(getattr(self.settings, setting), setting)
            except RunError as error:
                if method == "ask" and not isinstance(error, WorkerLost):  # a new env would raise it again
                    raise
                failures[share] = error
                if self._restarts + len(failures) > self.settings.max_restarts:
                    if self.settings.max_restarts:
                        raise RunError(
                            f"{error}\nAll {self.settings.max_restarts} of env.manager.max_restarts are used up."
                        ) from None
                    raise
        return results, failures

    def _reset_shares(self, shares: list[Share], seeds: Sequence[int]) -> dict[Share, RunError]:
        self._start(shares, self.description)
        obs, failures = self._exchange(shares, "reset", lambda share: (_part(seeds, share), self.changes.requests))
        self._obs.update(obs)
        return failures

    def _restart(self, failures: dict[Share, RunError]) -> None:
        """Replace whole workers, since a failure may have damaged anything in its process."""
        while failures:
            for share, error in failures.items():
                self._restarts += 1
                log.warning("Restarting the worker of envs %d to %d. %s", share[0], share[-1], error)
                self._workers.pop(share).end(_GRACE_AFTER_FAILURE)
                self._stepped.pop(share, None)
            if self._seeds:
                self._restarted.update(failures)
                sequences = [seed_sequence(seed, "restart", self._restarts) for seed in self._seeds]
                seeds = [integer_seeds(sequence, 1, SEED_BITS)[0] for sequence in sequences]
                failures = self._reset_shares(list(failures), seeds)
            else:  # no episode has begun
                self._start(list(failures), self.description)
                failures = self._exchange(list(failures), "ask", self._missed_changes)[1]

    def _missed_changes(self, share: Share) -> tuple[Any, ...]:
        return "catch_up", [(index, self.changes.requests) for index in share]

    def _start(self, shares: list[Share], description: EnvDescription | None) -> None:
        if not (absent := [share for share in shares if share not in self._workers]):
            return
        factories = [_pickled(index, each) for index, each in enumerate(self._factories)]
        specs = _registered_specs()
        for share in absent:
            self._workers[share] = WorkerProcess(share)
        for share in absent:
            self._workers[share].request("open", _part(factories, share), specs, self.options, share[0], description)
        for share in absent:
            self._workers[share].reply(self.settings.reset_timeout, "reset_timeout")

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """Stop all workers on an error or an interrupt, since their unread replies would answer later requests."""
        try:
            yield
        except BaseException:
            _end(self._workers, _GRACE_AFTER_FAILURE)
            raise


def _part(values: Any, share: Share) -> Any:
    return values[share.start : share.stop]


def _end(workers: dict[Share, WorkerProcess], grace: float) -> None:
    end_all([workers.pop(share) for share in list(workers)], grace)


def _pickled(index: int, factory: EnvFactory) -> bytes:
    try:
        return bytes(cloudpickle.dumps(factory))
    except Exception as error:
        raise UsageError(
            f"The function for env {index} cannot be sent to a worker process: {error}. "
            "Create files, locks and sockets inside the function, rather than capturing ones made outside it."
        ) from None


def _registered_specs() -> dict[str, bytes]:
    """Pickle the third-party env specs, so that a worker can make an id that only the user's script registered."""
    specs = {}
    for env_id, spec in gymnasium.registry.items():
        if not str(spec.entry_point).startswith("gymnasium."):
            with suppress(Exception):  # an unpicklable spec most likely belongs to an env that this run does not use
                specs[env_id] = cloudpickle.dumps(spec)
    return specs
