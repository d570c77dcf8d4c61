"""The task, which runs a list of middleware over a context, and the launcher, which runs it in many processes."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # a launcher needs no torch
