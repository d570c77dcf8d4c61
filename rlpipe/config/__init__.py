"""Loading and validating configs."""

from rlpipe.config.compile import compile_config
from rlpipe.config.loading import load_config

__all__ = ["compile_config", "load_config"]
