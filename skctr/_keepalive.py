"""TCP keepalive for the connections of a library that does not expose its sockets.

An unreachable host closes no connection, so a read from it blocks. The kernel's probes distinguish
it from a busy peer, however long that computes or holds the GIL.
"""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PROBES_PER_TIMEOUT = 6


@contextmanager
def enable_keepalive(timeout_seconds: int) -> Iterator[None]:
    """Make the TCP connections opened in the block fail if the peer's host stops responding.

    Does nothing except on Linux.
    """
    if sys.platform != "linux":
        yield
        return
    previous_sockets = _list_sockets()
    yield
    probe_interval = max(1, timeout_seconds // _PROBES_PER_TIMEOUT)
    for _, descriptor in _list_sockets() - previous_sockets:
        # Another thread may have opened a socket that is not TCP, or is closed by now.
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            for option, value in [
                (socket.TCP_KEEPIDLE, probe_interval),
                (socket.TCP_KEEPINTVL, probe_interval),
                (socket.TCP_USER_TIMEOUT, 1000 * timeout_seconds),
            ]:
                connection.setsockopt(socket.IPPROTO_TCP, option, value)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _list_sockets() -> set[tuple[str, int]]:
    """Return the name, which holds the inode, and the file descriptor of each open socket."""
    paths = Path("/proc/self/fd").iterdir()
    return {(os.path.realpath(path), int(path.name)) for path in paths if path.is_socket()}
