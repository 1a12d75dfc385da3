"""Pinned processes, and what /proc says of them."""

import os
import re
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_RECENT_PORTS: deque[int] = deque(maxlen=64)


class BenchError(Exception):
    """The run did not go as planned, so its figures would mislead."""


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise BenchError(otherwise)


def free_port() -> int:
    """The kernel may offer a port twice before its first taker has bound it."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = int(server.getsockname()[1])
        if port not in _RECENT_PORTS:
            _RECENT_PORTS.append(port)
            return port


def wait_until(condition: Callable[[], bool], what: str, every: float = 0.001) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        require(time.monotonic() < deadline, f"waited a minute for {what}")
        time.sleep(every)


@dataclass(frozen=True)
class Cpu:
    """Seconds, over all threads."""

    user: float
    total: float

    def __sub__(self, earlier: "Cpu") -> "Cpu":
        return Cpu(self.user - earlier.user, self.total - earlier.total)


class Server:
    """One process, listening on `port` by the time its `with` block starts."""

    def __init__(self, command: Sequence[str | Path], port: int, log: Path) -> None:
        self.port = port
        self._log = log
        self.started = time.perf_counter()
        # Keeps seawall's default store out of the user's own folder.
        env = {**os.environ, "XDG_STATE_HOME": str(log.parent)}
        with log.open("wb") as sink:
            self._child = subprocess.Popen(
                command, cwd=log.parent, env=env, stdout=sink, stderr=sink
            )
        self._proc = Path(f"/proc/{self._child.pid}")

    def __enter__(self) -> Self:
        try:
            wait_until(self._is_listening, f"port {self.port}")
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        # A build that gathers a profile writes it only on a clean exit.
        self._child.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(timeout=5)
        self._child.kill()
        self._child.wait()
        if error:
            error.add_note(f"--- {self._log.name}\n{self._log.read_text()[-2000:]}")

    def _is_listening(self) -> bool:
        require(self._child.poll() is None, f"exit {self._child.returncode} at start")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def cpu(self) -> Cpu:
        fields = (self._proc / "stat").read_text().rpartition(")")[2].split()
        user, system = (int(ticks) / TICKS_A_SECOND for ticks in fields[11:13])
        return Cpu(user, user + system)

    def status(self, field: str) -> int:
        """A number from /proc/PID/status: `Threads`, or `VmRSS` and `VmHWM` in KiB."""
        return _number(self._proc / "status", field)

    def descriptors(self) -> int:
        return len(list((self._proc / "fd").iterdir()))

    def wake_ups(self) -> int:
        threads = self._proc.glob("task/*/status")
        return sum(_number(thread, "voluntary_ctxt_switches") for thread in threads)


def _number(status: Path, field: str) -> int:
    return int(re.findall(rf"^{field}:\s+(\d+)", status.read_text(), re.MULTILINE)[0])
