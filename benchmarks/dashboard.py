"""`roving dashboard` opens 1,000 runs, a sweep of as many, a million metric lines, and a 1 GB log.

Each round has a new server, which has read nothing, and a new Chromium, which has shown only the
logo. The time runs from asking for the page until what was wanted is drawn in it. The memory is the
server's peak, with the growth of all the browser's processes added. The files were just written, so
the kernel may have them cached.

It needs Chromium on PATH, Playwright, and 1 GB in the temporary folder.
"""

import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
import psutil
from playwright.sync_api import Page, sync_playwright

from benchmarks.harness import Figure, number
from roving._runs import sweep_record
from roving._runs.index import Ending, Entry
from roving._runs.record import Record
from roving._sweeps.points import folder_of

RUNS, LINES, LOG_BYTES = 1000, 1_000_000, 10**9
MOST_SECONDS, MOST_MB = 2, 300
ROUNDS = 5
SWEEP, SEEDS = "search", 5
TOKEN = "benchmark"
FIRST_LINE, LAST_LINE = "the first line", "the last line"
METRICS = "return_mean", "return_std", "return_min", "return_max", "length_mean"
METRICS += "parameter_norm", "update_norm"
# Playwright's own waits look less and less often, up to twice a second.
APPEARS = """([selector, text]) => new Promise(function look(resolve) {
    const all = [...document.querySelectorAll(selector)];
    const isThere = all.some((each) => each.textContent.includes(text));
    requestAnimationFrame(() => (isThere ? resolve() : look(resolve)));
})"""


def figures() -> Iterator[Figure]:
    yield from measure(f"{RUNS:,} runs", many_runs, "", see_list)
    yield from measure(f"a sweep of {RUNS:,} runs", large_sweep, "sweep/{}", see_sweep)
    yield from measure(
        f"{LINES:,} metric lines", long_run, "run/{}/curves", see_curves, see_every_line
    )
    yield from measure("a 1 GB log", loud_run, "run/{}/logs", see_end_of_log, search_whole_log)


def see_list(page: Page) -> None:
    page.evaluate(APPEARS, [".list-foot", f"of {RUNS:,} runs"])


def see_sweep(page: Page) -> None:
    """The winner is named only once every run has been read."""
    for selector in (".winner b", ".ranked tr.run", ".scatter canvas", ".bands .legend li"):
        page.evaluate(APPEARS, [selector, ""])


def see_curves(page: Page) -> None:
    page.evaluate(APPEARS, [".chart canvas", ""])


def see_every_line(page: Page) -> str:
    page.evaluate(APPEARS, ["figcaption", f"Thinned from {LINES:,} points"])
    return "a sample stands in until every line has been read"


def see_end_of_log(page: Page) -> None:
    page.evaluate(APPEARS, [".lines > :last-child", LAST_LINE])


def search_whole_log(page: Page) -> str:
    page.fill("input[type=search]", FIRST_LINE)
    page.keyboard.press("Enter")
    page.evaluate(APPEARS, [".matches", "1 matching line in all"])
    return "a search has been through all of it"


def measure(
    name: str,
    write: Callable[[Path], None],
    route: str,
    see: Callable[[Page], None],
    go_on: Callable[[Page], str] | None = None,
) -> Iterator[Figure]:
    seconds, later, servers, browsers, sequel = [], [], [], [], ""
    with tempfile.TemporaryDirectory(prefix="roving-benchmark-") as folder:
        write(Path(folder))
        os.sync()
        if route:
            with served(folder) as (_, url):
                route = route.format(only_key(url))
        for _ in range(ROUNDS):
            with served(folder) as (server, url), browser() as page:
                page.goto(f"{url}logo.svg")  # A user's browser has finished starting.
                before, began = browser_mb(server), time.perf_counter()
                page.goto(f"{url}#/{route}", wait_until="commit")
                see(page)
                seconds.append(time.perf_counter() - began)
                if go_on:
                    sequel = go_on(page)
                    later.append(time.perf_counter() - began)
                browsers.append(browser_mb(server) - before)
                servers.append(peak_mb(server))
    detail = f"{sequel}, after {number(median(later))} s" if later else ""
    yield Figure(f"dashboard, {name}: time to open", seconds, "s", None, MOST_SECONDS, detail)
    detail = f"server {number(median(servers))} MB, browser {number(median(browsers))} MB"
    totals = [sum(pair) for pair in zip(servers, browsers, strict=True)]
    yield Figure(f"dashboard, {name}: memory", totals, "MB", None, MOST_MB, detail)


@contextmanager
def served(folder: str) -> Iterator[tuple[int, str]]:
    with subprocess.Popen(
        [sys.executable, "-m", "roving", "dashboard", "--port=0"],
        cwd=folder,
        env={**os.environ, "ROVING_HOME": f"{folder}/home", "ROVING_DASHBOARD_TOKEN": TOKEN},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            if not (url := server.stdout.readline().partition("#")[0]):
                raise RuntimeError(f"The dashboard did not start:\n{server.stderr.read()}")
            yield server.pid, url
        finally:
            server.terminate()


@contextmanager
def browser() -> Iterator[Page]:
    if not (program := shutil.which("chromium")):
        raise RuntimeError("chromium is not on PATH. .ci/install-programs gets it.")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        page = chromium.new_page(viewport={"width": 1440, "height": 900})
        page.add_init_script(f"localStorage.setItem('roving-token', '{TOKEN}')")
        yield page
        chromium.close()


def only_key(url: str) -> str:
    request = urllib.request.Request(f"{url}api/runs", headers={"authorization": f"Bearer {TOKEN}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        listing = json.load(reply)
    return (listing["runs"] or listing["sweeps"])[0]["key"]


def peak_mb(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def browser_mb(server: int) -> float:
    """Its processes share most of their pages, and this counts each page once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.pid != server and process.name().startswith("chrom"):
                total += process.memory_full_info().pss
    return total / 1e6


def many_runs(project: Path) -> None:
    for index in range(RUNS):
        write_metrics(finished_run(project, index), 50)


def large_sweep(project: Path) -> None:
    """200 drawn settings, with 5 seeds each."""
    draws, points = random.Random(0), {}
    for _ in range(RUNS // SEEDS):
        rate, hidden = 10 ** draws.uniform(-5, -1), draws.choice(["32", "64", "128", "256"])
        setting = {"lr": f"{rate:.4g}", "gamma": f"{draws.uniform(0.9, 1):.4g}", "hidden": hidden}
        for point in ({**setting, "seed": str(seed)} for seed in range(SEEDS)):
            gain = 60 / (1 + (math.log10(rate) + 3) ** 2)
            facts = {"algorithm": "ars", "result": {"return_mean": 7 * gain + 50 * draws.random()}}
            folder = finished_run(project, len(points), f"{SWEEP}/{folder_of(point)}", **facts)
            write_metrics(folder, 50, gain)
            points[folder.name] = point
    record = sweep_record.extended(project / "runs" / SWEEP, ["python", "train.py"], [], {}, points)
    ranking = {"metric": "return_mean", "over": ["seed"]}
    sweep_record.write(project / "runs" / SWEEP, record | {"ranking": ranking})


def long_run(project: Path) -> None:
    write_metrics(finished_run(project, 0), LINES)


def loud_run(project: Path) -> None:
    (logs := finished_run(project, 0) / "logs").mkdir()
    lines = (f"[worker-{n % 8}] step {n}: loss {random.random():.6f}\n" for n in range(25_000))
    block = "".join(lines).encode()
    with open(logs / "output-000001.log", "wb") as log:
        log.write(f"{FIRST_LINE}\n".encode())
        while log.tell() < LOG_BYTES:
            log.write(block)
        log.write(f"{LAST_LINE}\n".encode())


def finished_run(project: Path, index: int, in_sweep: str = "", **facts: Any) -> Path:
    name, command = f"train-{index}", ["python", "train.py", "--seed", str(index)]
    folder, entries = project / "runs" / (in_sweep or name), project / "home" / "runs"
    folder.mkdir(parents=True)
    entries.mkdir(parents=True, exist_ok=True)
    record = Record(
        name=name, state="finished", command=command, code_hash="", packages={}, **facts
    )
    (folder / "run.json").write_bytes(record.encode())
    entry = Entry(
        name=name,
        id=f"{index:08x}",
        created=time.time() - 60 * index,
        command=command,
        local=str(folder),
        is_local=True,
        ending=Ending("finished", "", 0),
        sweep=SWEEP if in_sweep else "",
    )
    (entries / f"{entry.id}.json").write_bytes(msgspec.json.encode(entry))
    return folder


def write_metrics(folder: Path, count: int, gain: float = 1) -> None:
    """With the keys that `roving train ars` logs."""
    with open(folder / "metrics.jsonl", "wb") as file:
        for n in range(1, count + 1):
            line = {"iteration": n, "steps": 16_000 * n, "episodes": 16 * n, "seconds": n / 7}
            line |= {key: gain * n**0.5 + 50 * random.random() for key in METRICS}
            file.write(msgspec.json.encode(line | {"workers": 8, "failed_episodes": 0}) + b"\n")
