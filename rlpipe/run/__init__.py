"""The stored formats: the run folder, metrics, weights and snapshots."""

from typing import TYPE_CHECKING

from rlpipe.run.folder import Run
from rlpipe.utils.lazy import lazy_exports

if TYPE_CHECKING:  # it lives in tools/, and is public under this name
    from rlpipe.tools.trained import TrainedPolicy

__all__ = ["Run", "TrainedPolicy"]
__getattr__ = lazy_exports(__name__, {"rlpipe.tools.trained": ["TrainedPolicy"]})
