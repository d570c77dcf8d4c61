"""Loading and validating configs."""

from rlpipe.config.compile import compile_config
from rlpipe.config.loading import load_config
from rlpipe.config.remedies import remedy_for
from rlpipe.config.schema import Config

__all__ = ["Config", "compile_config", "load_config", "remedy_for"]
