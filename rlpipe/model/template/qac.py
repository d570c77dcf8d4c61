"""Where DI-engine's scripts import `ContinuousQAC` from."""

from rlpipe.utils.lazy import lazy_exports

__all__ = ["ContinuousQAC"]  # noqa: F822
__getattr__ = lazy_exports(__name__, {"rlpipe.ding.networks": __all__})
