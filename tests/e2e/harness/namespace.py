"""A network namespace with nothing but loopback, for apps that name public hosts."""

import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Self

#: An address of the namespace's loopback device that is not a loopback address.
OUTSIDE = "192.0.2.1"

SET_UP = f"""
    ip link set lo up && ip address add {OUTSIDE}/32 dev lo && test -z "$(ip route show)" &&
    mount --bind "$0" /etc/hosts && exec "$@"
"""
# A socket stays in the namespace that it was made in, whoever then holds it.
HAND_OVER = """
import socket, sys
parent, listener = socket.socket(fileno=0), socket.create_server(("127.0.0.1", 443))
socket.send_fds(parent, [b"."], [listener.fileno()])
parent.recv(1)
"""


class Namespace:
    """In it, `names` resolve to loopback, where `listener` has port 443. Nothing else resolves."""

    def __init__(self, names: Sequence[str], folder: Path) -> None:
        hosts = folder / "hosts"
        hosts.write_text(f"127.0.0.1 localhost {' '.join(names)}\n")
        self._channel, theirs = socket.socketpair()
        with theirs:
            unshare = ["unshare", "--map-root-user", "--net", "--mount"]
            command = [*unshare, "sh", "-c", SET_UP, str(hosts), sys.executable, "-c", HAND_OVER]
            self._holder = subprocess.Popen(command, stdin=theirs.fileno())
        _, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
        if not descriptors:
            raise RuntimeError("no network namespace: this user must be allowed `unshare --user`")
        self.listener = socket.socket(fileno=descriptors[0])
        #: Goes before a command, to run it inside.
        self.enter = [
            *("nsenter", f"--target={self._holder.pid}", "--preserve-credentials"),
            *("--user", "--net", "--mount", f"--wd={folder}"),
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()
        self._holder.wait()
