"""Child processes, ports and waiting."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

ROOT = Path(__file__).resolve().parents[3]

T = TypeVar("T")


def wait_until(condition: Callable[[], T | None], what: str = "", timeout: float = 30) -> T:
    """Polls until `condition` gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what or condition}")
        time.sleep(0.05)
    return result


def free_port() -> int:
    """For programs that cannot bind port 0 and say what they got."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Process:
    """A child whose stdout and stderr go to one file. Leaving its `with` block kills it."""

    def __init__(
        self,
        command: Sequence[str | Path],
        folder: Path,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.folder = folder
        self._log = folder / "output.log"
        with self._log.open("wb") as log:
            self.child = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_for(self, condition: Callable[[], T | None], what: str) -> T:
        """Like `wait_until`, but fails at once, with the output, if the child exits."""

        def check() -> T | None:
            if self.child.poll() is not None:
                raise RuntimeError(f"exit {self.child.returncode} before {what}:\n{self.output}")
            return condition()

        return wait_until(check, what, timeout=60)

    def stop(self) -> int:
        """Sends SIGTERM and returns the exit code."""
        self.child.terminate()
        return self.child.wait(60)

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        # pytest shows this only for a test that failed.
        print(f"--- {self.folder.name}\n{self.output[-8000:]}")
