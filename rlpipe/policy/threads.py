"""How many CPU threads torch uses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from rlpipe.policy.base import Policy


@contextmanager
def torch_threads(policies: Sequence[Policy[Any]], learns: bool) -> Iterator[None]:
    """Use the threads that suit these policies, and then those that were set before."""
    before = torch.get_num_threads()
    # For a small model, waking a second thread costs more than it saves. Nodes that only act share the cores.
    wanted = [p.settings.num_threads or (before if learns and not p.is_small else 1) for p in policies]
    torch.set_num_threads(max(wanted, default=before))
    try:
        yield
    finally:
        torch.set_num_threads(before)
