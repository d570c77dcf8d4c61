"""How many CPU threads torch uses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from rlpipe.policy.base import Policy


@contextmanager
def torch_threads(policies: Sequence[object]) -> Iterator[None]:
    """Use the threads that suit these policies, and then those that were set before."""
    before = torch.get_num_threads()
    # For a small model, waking a second thread costs more than it saves.
    wanted = [p.settings.num_threads or (1 if p.is_small else before) for p in policies if isinstance(p, Policy)]
    torch.set_num_threads(max(wanted, default=before))
    try:
        yield
    finally:
        torch.set_num_threads(before)
