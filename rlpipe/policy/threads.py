"""How many CPU threads torch uses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from rlpipe.policy.base import Policy

_SMALL = 500_000  # parameters; below this, waking a second thread costs more than it saves


@contextmanager
def torch_threads(policies: Sequence[object]) -> Iterator[None]:
    """Use the threads that suit these policies, and then those that were set before."""
    before = torch.get_num_threads()
    wanted = [_threads(policy, before) for policy in policies if isinstance(policy, Policy)]
    torch.set_num_threads(max(wanted, default=before))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _threads(policy: Policy[Any], default: int) -> int:
    convolves = any(isinstance(module, torch.nn.Conv2d) for module in policy.model.modules())
    small = not convolves and sum(parameter.numel() for parameter in policy.model.parameters()) < _SMALL
    return policy.settings.num_threads or (1 if small else default)
