"""Run the named suites, or all of them. The status is 1 if one broke or missed a target."""

import argparse
import importlib
import os
import socket
import sys
import traceback
from collections.abc import Iterator
from typing import TextIO

from benchmarks import conditions, page
from benchmarks.harness import Figure

SUITES = ("pool", "messages", "training", "scale", "learning", "paper", "vector", "collector")
SUITES += ("gradients", "serving", "returns", "locomotion", "humanoid", "dashboard", "startup")
SUITES += ("distance", "games", "particles", "particles_speed", "search")
IN_A_LAB = {"clusters", "hosts"}
ISOLATED = "BENCHMARKS_ISOLATED"


def leave_the_network() -> None:
    """Start again with loopback alone: Ray calls public addresses to learn its own."""
    if sys.platform != "linux" or os.environ.get(ISOLATED):
        return
    os.environ[ISOLATED] = "1"
    unshare = ["unshare", "--net"] + (["--map-root-user"] if os.geteuid() else [])
    os.execvp("unshare", [*unshare, sys.executable, "-m", "benchmarks", *sys.argv[1:]])


def raise_loopback() -> None:
    import fcntl
    import struct

    set_flags, up = 0x8914, 0x1  # SIOCSIFFLAGS and IFF_UP, so that iproute2 is not needed
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def keep_standard_output() -> TextIO:
    """For the report alone. What peers and workers print goes to standard error."""
    report = open(os.dup(1), "w")  # noqa: SIM115
    os.dup2(2, 1)
    return report


def run(suite: str, report: TextIO) -> bool:
    """Whether every figure was measured, and met its target."""

    def noted() -> Iterator[Figure]:
        for figure in importlib.import_module(f"benchmarks.{suite}").figures():
            met.append(figure.met)
            yield figure

    met: list[bool] = []
    try:
        for line in page.section(suite, noted(), conditions.describe(suite)):
            print(line, file=report, flush=True)
    except Exception:
        traceback.print_exc()
        return False
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    suites = parser.parse_args().suites or SUITES
    if unknown := set(suites) - {*SUITES, *IN_A_LAB}:
        parser.error(f"no suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
    if IN_A_LAB.isdisjoint(suites):  # A lab is sealed already.
        leave_the_network()
    if os.environ.get(ISOLATED):
        raise_loopback()
    with keep_standard_output() as report:
        passed = [run(suite, report) for suite in suites]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
