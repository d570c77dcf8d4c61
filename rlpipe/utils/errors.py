"""The two kinds of failure that rlpipe explains. Any other exception is a bug, ours or the caller's."""


class UsageError(ValueError):
    """Bad input. The message gives the cause and the fix; the command line exits with status 2."""


class RunError(RuntimeError):
    """A run that began cannot go on. The command line exits with status 1."""
