"""The two errors that rlpipe raises with a cause and a fix. Any other exception is a bug, ours or the caller's."""


class UsageError(ValueError):
    """Invalid input, such as a bad config. The message gives the cause and the fix; the command exits with status 2."""


class RunError(RuntimeError):
    """A failure during a run, such as a NaN loss. The command exits with status 1."""
