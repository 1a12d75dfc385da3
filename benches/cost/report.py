"""Results as Markdown."""

import platform
import re
import subprocess
from pathlib import Path
from statistics import median

from proxies import KINDS
from rig import Figures
from scenes import SCENES

#: Every round's figures, by scene and then by proxy.
Results = dict[str, dict[str, list[Figures]]]


def setting(programs: dict[str, Path], rounds: int, seconds: int) -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = models[0] if models else platform.machine()
    versions = ", ".join(f"{name} {_version(name, path)}" for name, path in programs.items())
    return f"{processor}; {versions}. Medians of {rounds} interleaved rounds of {seconds} s."


def tables(results: Results) -> str:
    sections = []
    for scene, rounds_by_proxy in results.items():
        rows = {proxy: _medians(rounds) for proxy, rounds in rounds_by_proxy.items()}
        columns, yardsticks = rows["seawall"].keys(), dict(rounds_by_proxy)
        ours = yardsticks.pop("seawall")
        if not SCENES[scene].with_peers and "chat" in results:
            yardsticks["its own `chat`"] = results["chat"]["seawall"]

        lines = [["", *columns], ["---", *("--:" for _ in columns)]]
        lines += ([proxy, *map(_number, row.values())] for proxy, row in rows.items())
        lines += (
            [f"seawall ÷ {name}", *(_ratio(ours, theirs, column) for column in columns)]
            for name, theirs in yardsticks.items()
            if theirs[0].keys() & columns
        )
        table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        sections.append(f"### {SCENES[scene].title} (`{scene}`)\n\n{table}")
    return "\n\n".join(sections)


def one_line(figures: Figures) -> str:
    return "; ".join(f"{column} {_number(value)}" for column, value in figures.items())


def _medians(rounds: list[Figures]) -> Figures:
    return {column: median(figures[column] for figures in rounds) for column in rounds[0]}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.1f}"


def _ratio(ours: list[Figures], theirs: list[Figures], column: str) -> str:
    """The median of each round's own ratio, which a slow spell of the machine hardly moves."""
    pairs = zip(ours, theirs, strict=True)
    ratios = [one[column] / other[column] for one, other in pairs if other.get(column)]
    return f"{median(ratios):.2f}" if ratios else ""


def _version(name: str, program: Path) -> str:
    command = [str(program), KINDS[name].version_flag]
    banner = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    return str(re.findall(r"\d+\.\d+\.\d+", banner)[0])
