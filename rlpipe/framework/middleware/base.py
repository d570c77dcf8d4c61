"""Base classes of the bundled middleware."""

from functools import cached_property
from typing import Any

import numpy as np

from rlpipe.config import schema
from rlpipe.data.batch import Batch
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.runtime import current_task
from rlpipe.framework.scheduler import Role
from rlpipe.utils.errors import UsageError

Config = Any
"""What `compile_config` returns."""


class Bundled:
    """Base class of the bundled middleware. The task finds the config, policy and envs through its attributes."""

    role: Role | None = Role.LEARNER
    reads: tuple[object, ...] = ()
    writes: tuple[object, ...] = ()

    def __init__(self, cfg: Config | None) -> None:
        if cfg is not None and not isinstance(cfg, schema.Config):
            raise UsageError(f"{type(self).__name__} takes the config that compile_config returns, not {cfg!r:.80}")
        self.cfg: Config = cfg

    @property
    def shared(self) -> dict[str, Any]:
        """Objects that other middleware may hold too, so that a snapshot saves each only once."""
        return {name: vars(self)[name] for name in ("policy", "buffers", "reward_model") if name in vars(self)}

    def seeds(self, purpose: str) -> np.random.SeedSequence:
        return current_task().seeds(purpose, self.cfg.seed if self.cfg else None)

    def trajectories(self, ctx: OnlineRLContext) -> Batch:
        if not isinstance(ctx.trajectories, Batch):
            raise UsageError(
                f"{type(self).__name__} needs a Batch in ctx.trajectories, not {type(ctx.trajectories).__name__}; "
                "add StepCollector or EpisodeCollector before it"
            )
        return ctx.trajectories


class Random(Bundled):
    """A middleware with its own random generator, which snapshots save."""

    purpose: str

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seeds(self.purpose))

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self.rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]
