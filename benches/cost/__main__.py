"""Measures what a call costs through seawall, beside nginx, HAProxy and Envoy.

Each proxy runs alone on one core; wrk and an nginx upstream share another. CPU is the proxy's user
plus system time. Rounds are interleaved, so that drift falls on all alike: compare only within
one run. Progress goes to stderr and Markdown to stdout. Needs Linux, wrk, nginx and openssl.
"""

import argparse
import os
import resource
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import report
from machine import BenchError
from proxies import KINDS
from rig import Bench
from scenes import SCENES

RELEASE_BUILD = Path(__file__).resolve().parents[2] / "target/release/seawall"
#: Debian keeps nginx and HAProxy off an ordinary user's PATH.
SEARCH_PATH = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python3 benches/cost",
        description=__doc__,
        epilog="scenes:\n" + "\n".join(f"  {name:15}{s.title}" for name, s in SCENES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scenes", nargs="*", metavar="SCENE", help="default: all")
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    parser.add_argument("--seconds", type=positive, default=5, help="a measurement; default: 5")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=[name for name in KINDS if name != "seawall"],
        default=["nginx", "haproxy", *(["envoy"] if shutil.which("envoy") else [])],
        help="default: nginx, haproxy, and envoy if it is on the PATH",
    )
    parser.add_argument("--binary", default=RELEASE_BUILD, help="default: the release build")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenes) - set(SCENES):
        parser.error(f"no scene {', '.join(unknown)}; choose from {', '.join(SCENES)}")
    return arguments


def find(program: str | Path) -> Path:
    found = shutil.which(program, path=SEARCH_PATH)
    if not found:
        raise BenchError(f"cannot find {program}")
    return Path(found).absolute()


def claim_machine() -> int:
    """Keeps this process and its children to one core, and returns another for the proxy."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise BenchError("two cores are needed")
    os.sched_setaffinity(0, {cores[0]})
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return cores[-1]


def main() -> None:
    arguments = parse_arguments()
    find("wrk")
    proxies = {"seawall": find(arguments.binary), **{p: find(p) for p in arguments.peers}}
    programs = {**proxies, "nginx": find("nginx")}
    core = claim_machine()

    results: report.Results = {}
    for round_number in range(1, arguments.rounds + 1):
        for scene in arguments.scenes or SCENES:
            for proxy in proxies if SCENES[scene].with_peers else ["seawall"]:
                print(f"{round_number} {scene} {proxy}: ", end="", file=sys.stderr, flush=True)
                with TemporaryDirectory(prefix="seawall-cost-") as folder:
                    bench = Bench(proxy, programs, core, arguments.seconds, Path(folder))
                    figures = SCENES[scene].run(bench)
                print(report.one_line(figures), file=sys.stderr)
                results.setdefault(scene, {}).setdefault(proxy, []).append(figures)

    print(report.setting(proxies, arguments.rounds, arguments.seconds), end="\n\n")
    print(report.tables(results))


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
