"""The run folder: its metrics and weights, and what can be done with them."""

from typing import TYPE_CHECKING

from rlpipe.run.folder import Run
from rlpipe.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from rlpipe.tools.trained import TrainedPolicy

__all__ = ["Run", "TrainedPolicy"]
__getattr__ = lazy_exports(__name__, {"rlpipe.tools.trained": ["TrainedPolicy"]})
