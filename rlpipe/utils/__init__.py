"""Seeding and torch.distributed."""

from typing import TYPE_CHECKING

from rlpipe.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from rlpipe.utils.distributed import get_rank, get_world_size
    from rlpipe.utils.global_rng import set_pkg_seed
    from rlpipe.utils.torchrun import DDPContext, DistContext

__all__ = ["DDPContext", "DistContext", "get_rank", "get_world_size", "set_pkg_seed"]
__getattr__ = lazy_exports(
    __name__,
    {
        "rlpipe.utils.distributed": ["get_rank", "get_world_size"],
        "rlpipe.utils.global_rng": ["set_pkg_seed"],
        "rlpipe.utils.torchrun": ["DDPContext", "DistContext"],
    },
)
