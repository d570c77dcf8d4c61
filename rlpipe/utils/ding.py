"""Names of `rlpipe.utils` that exist for DI-engine's scripts."""

from rlpipe.utils.torchrun import DistContext

DDPContext = DistContext
