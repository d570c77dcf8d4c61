"""Base classes of the bundled middleware."""

from functools import cached_property
from typing import Any

import numpy as np

from rlpipe.data.batch import Batch
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.hooks import Hooks, Role
from rlpipe.framework.runtime import Task, current_task
from rlpipe.framework.session.setup import Uses
from rlpipe.utils.errors import UsageError


class Bundled(Hooks[Task]):
    """A learner's middleware that reads and writes nothing, unless a subclass says otherwise."""

    role: Role | None = Role.LEARNER
    writes: tuple[object, ...] = ()
    uses: Uses = Uses()

    def trajectories(self, ctx: OnlineRLContext) -> Batch:
        if not isinstance(ctx.trajectories, Batch):
            raise UsageError(
                f"{self.name or type(self).__name__} needs a Batch in ctx.trajectories, not "
                f"{type(ctx.trajectories).__name__}; add StepCollector or EpisodeCollector before it"
            )
        return ctx.trajectories


class Seeded(Bundled):
    """A middleware with its own random generator, which snapshots save."""

    purpose: str

    def seeds(self, purpose: str) -> np.random.SeedSequence:
        return current_task().seeds(purpose, None if self.uses.cfg is None else self.uses.cfg.seed)

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seeds(self.purpose))

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self.rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]
