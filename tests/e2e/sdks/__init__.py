"""The same calls through the examples' Node and Python clients, with outcomes in one shape."""

import json
import subprocess
from dataclasses import dataclass

from harness import ROOT

from .python_calls import CALLS, describe

#: Runs a TypeScript file, from any folder.
NODE = ["node", "--import", (ROOT / "node_modules/tsx/dist/loader.mjs").as_uri()]


@dataclass
class Outcome:
    """What a call yielded, piece by piece, and then raised, if anything."""

    pieces: list[str]
    error: str | None = None
    message: str = ""
    code: str | int | None = None

    @property
    def value(self):
        assert self.error is None, f"{self.error}: {self.message}"
        return self.pieces


class Python:
    language = "python"

    def call(self, name, url, *, text="Hello", on_piece=None):
        """`on_piece` is a file to touch whenever a piece arrives."""
        pieces = []
        try:
            for piece in CALLS[name](url, text):
                pieces.append(piece)
                if on_piece:
                    on_piece.touch()
        except Exception as error:
            return Outcome(pieces, **describe(error))
        return Outcome(pieces)


class Node:
    """One process serves every test, since loading the SDKs takes seconds."""

    language = "node"

    def __init__(self):
        self._child = subprocess.Popen(
            [*NODE, ROOT / "tests/e2e/sdks/node-calls.ts"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def call(self, name, url, *, text="Hello", on_piece=None):
        order = {"name": name, "url": url, "text": text, "onPiece": on_piece and str(on_piece)}
        print(json.dumps(order), file=self._child.stdin, flush=True)
        return Outcome(**json.loads(self._child.stdout.readline()))

    def close(self):
        self._child.kill()
        self._child.communicate()
