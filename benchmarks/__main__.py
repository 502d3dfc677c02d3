"""Run the named suites, or all of them. The status is 1 if a target was missed."""

import argparse
import importlib
import importlib.metadata
import os
import platform
import socket
import sys

SUITES = ("pool", "messages", "training", "scale", "learning", "paper", "vector")
SUITES += ("gradients", "serving", "returns", "dashboard", "startup")
IN_A_LAB = {"clusters", "hosts"}
PACKAGES = ("numpy", "gymnasium", "mujoco", "ray", "evotorch", "torch")
PACKAGES += ("jax", "optax", "stable-baselines3", "sbx-rl")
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


def describe_machine() -> str:
    installed = {
        found.name.lower().replace("_", "-"): found.version
        for found in importlib.metadata.distributions()
    }
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    machine = f"{os.cpu_count()} CPUs, {platform.machine()}"
    return f"{machine}, Python {platform.python_version()}, {versions}"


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
    print(describe_machine(), flush=True)
    missed = False
    for suite in suites:
        for figure in importlib.import_module(f"benchmarks.{suite}").figures():
            print(figure, flush=True)
            missed |= not figure.met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
