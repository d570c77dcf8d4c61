"""Seed, save and restore the global generators of a worker process, for envs that draw from them."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlpipe.envs.attributes import Request
from rlpipe.envs.managers.group import Group
from rlpipe.utils.seeding import seed_global_generators


class SeededGroup(Group):
    """The envs of one worker. Each `reset` seeds the process's global generators from the seed of its first env."""

    _made_unseeded = False

    def reset(self, seeds: Sequence[int], changes: Sequence[Request]) -> Any:
        if self._made_unseeded:
            self.close()
            self._made_unseeded = False
        seed_global_generators(seeds[0])
        return super().reset(seeds, changes)

    def ask(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        answers = super().ask(method, arguments)
        if method == "history" and answers[0] is not None:
            answers[0]["globals"] = _global_state()
        elif method == "replay" and "globals" in arguments[0][0]:
            python, numpy = arguments[0][0]["globals"]
            random.setstate(python)
            np.random.set_state(numpy)
        return answers

    def _make(self, count: int) -> None:
        if self._description is not None:
            super()._make(count)
            return
        # Env 0 is made for its spaces before any seed is known. If its constructor draws, `reset` makes it again.
        before = _global_state()
        super()._make(count)
        self._made_unseeded = _global_state() != before


def _global_state() -> tuple[Any, Any]:
    kind, words, *rest = np.random.get_state()
    return random.getstate(), (kind, np.asarray(words).tolist(), *rest)
