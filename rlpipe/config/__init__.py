"""Loading and validating configs."""

from rlpipe.config.compile import compile_config
from rlpipe.config.loading import load_config
from rlpipe.config.opponents import read_opponents
from rlpipe.config.remedies import remedy_for
from rlpipe.config.schema import Config
from rlpipe.config.stored_policy import read_policy

__all__ = ["Config", "compile_config", "load_config", "read_opponents", "read_policy", "remedy_for"]
