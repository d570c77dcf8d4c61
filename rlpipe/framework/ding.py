"""Names of `rlpipe.framework` that exist for DI-engine's scripts."""

from collections.abc import Mapping
from typing import Any


def ding_init(cfg: Mapping[str, Any]) -> None:
    """Do nothing. `task.run()` creates the run folder itself."""
