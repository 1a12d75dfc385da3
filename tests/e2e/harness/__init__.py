"""What the end-to-end tests are made of. conftest.py offers these as fixtures."""

from .mock import Mock, Reply, Request, event_stream
from .namespace import OUTSIDE, Namespace
from .process import ROOT, Process, free_port, is_listening, wait_until
from .seawall import Seawall, seawall_binary
from .services import LlamaCpp, Prometheus, Redis

__all__ = [
    "OUTSIDE",
    "ROOT",
    "LlamaCpp",
    "Mock",
    "Namespace",
    "Process",
    "Prometheus",
    "Redis",
    "Reply",
    "Request",
    "Seawall",
    "event_stream",
    "free_port",
    "is_listening",
    "seawall_binary",
    "wait_until",
]
