"""A stand-in for Windows. With this folder in PYTHONPATH, it applies to every Python process.

Only rlpipe's modules see it, since other libraries have their own code for each system.
"""

import builtins
import os
import signal
import subprocess
from types import ModuleType

POSIX_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios"}
POSIX_NAMES = {
    "os": "fork killpg getuid geteuid getpgid setsid sched_getaffinity sysconf uname memfd_create fdatasync pread"
    " posix_fallocate register_at_fork O_ASYNC O_DIRECTORY WNOHANG",
    "signal": "SIGKILL SIGHUP SIGALRM SIGPIPE SIGCHLD SIGSTOP SIGCONT SIGUSR1 SIGQUIT alarm setitimer pthread_sigmask"
    " pthread_kill",
    "select": "poll epoll POLLIN",
    "socket": "AF_UNIX",
}


class Popen(subprocess.Popen):
    def __init__(self, *arguments, creationflags=0, start_new_session=False, pass_fds=(), **options):
        assert not pass_fds, "pass_fds is not supported on Windows"
        super().__init__(*arguments, start_new_session=bool(creationflags), **options)

    def send_signal(self, number):
        """Like `os.kill`, it ends the process without calling a handler."""
        super().send_signal(signal.SIGKILL)


REPLACED = {
    "os": {"name": "nt", "kill": lambda pid, number: os.kill(pid, signal.SIGKILL)},
    "subprocess": {"Popen": Popen, "CREATE_NEW_PROCESS_GROUP": 512},
    "sys": {"platform": "win32"},
}


def as_on_windows(module):
    name, copy = module.__name__, ModuleType(module.__name__)
    vars(copy).update(vars(module) | REPLACED.get(name, {}))
    for missing in POSIX_NAMES.get(name, "").split():
        vars(copy).pop(missing, None)
    return copy


real_import = builtins.__import__


def import_as_on_windows(name, globals=None, locals=None, fromlist=(), level=0):
    is_ours = globals and (globals.get("__package__") or "").startswith("rlpipe")
    if is_ours and name in POSIX_MODULES:
        raise ModuleNotFoundError(f"Windows has no module {name}")
    module = real_import(name, globals, locals, fromlist, level)
    return as_on_windows(module) if is_ours and name in {*POSIX_NAMES, *REPLACED} else module


builtins.__import__ = import_as_on_windows
