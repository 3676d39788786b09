"""Runs a command as on Windows: espflock's code finds nothing that only Unix has.

Libraries keep it all, since they choose their own ways by system. Ports are still ptys.
"""

import builtins
import os
import select
import signal
import socket
import sys
import time
import types

MODULES = {
    "fcntl",
    "termios",
    "pty",
    "tty",
    "resource",
    "pwd",
    "grp",
    "posix",
    "curses",
    "readline",
    "syslog",
}
NAMES = {
    os: """fork forkpty openpty getuid geteuid getgid getegid getgroups setsid killpg getpgid mkfifo uname
        chown fchown fchmod wait waitid pread pwrite sync statvfs sysconf ttyname nice getloadavg set_blocking
        get_blocking sched_getaffinity major minor O_NONBLOCK O_NOCTTY O_NOFOLLOW O_CLOEXEC O_DIRECTORY""",
    signal: "SIGKILL SIGHUP SIGALRM SIGPIPE SIGQUIT SIGUSR1 SIGWINCH SIGCHLD alarm pause setitimer",
    select: "poll epoll POLLIN",
    socket: "AF_UNIX",
    time: "tzset clock_gettime",
}


def restrict():
    reduced = {}
    for module, names in NAMES.items():
        reduced[module.__name__] = copy = types.ModuleType(module.__name__)
        vars(copy).update({name: value for name, value in vars(module).items() if name not in names.split()})
    plain_import = builtins.__import__

    def restricted(name, scope=None, *rest, **options):
        if (scope or {}).get("__name__", "").partition(".")[0] in ("espflock", "flockcore"):
            if name.partition(".")[0] in MODULES:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            if name in reduced:
                return reduced[name]
        return plain_import(name, scope, *rest, **options)

    builtins.__import__ = restricted


if __name__ == "__main__":
    restrict()
    if sys.argv[1] == "-c":
        exec(sys.argv[2])
    else:
        from espflock.cli import main

        sys.exit(main())
