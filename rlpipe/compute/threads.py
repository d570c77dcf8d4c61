"""How many CPU threads torch uses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from rlpipe.policy.base import Policy


def suitable_threads(policies: Sequence[Policy[Any]], learns: bool) -> int:
    """For a small model, waking a second thread costs more than it saves. Nodes that only act share the cores."""
    now = torch.get_num_threads()
    wanted = [p.settings.num_threads or (min(now, p.useful_threads or now) if learns else 1) for p in policies]
    return max(wanted, default=now)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Use that many, and then as many as before."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
