"""What the dashboard's page shows of runs on each engine, in real Chromium."""

import contextlib
import re
import sys

import psutil
import pytest
from dashboard.browsing import *  # noqa: F403
from dashboard.browsing import photograph
from engines import BASE_IMAGE, CONTAINERS, IS_HOSTS_LAB, REMOTE, hub_pid, lab, to_lend
from playwright.sync_api import expect

import roving

TRAINS_AND_CANNOT_SAVE = """
    import itertools, sys, time, roving
    from roving import rl
    if __name__ == "__main__":
        result = rl.train("ars", "CartPole-v1", name="pole", steps=300, directions=4, workers=1)
        print(f"It came to {result.return_mean:.1f}")
        for count in itertools.count():
            if roving.should_stop():
                print("No room for the checkpoint")
                sys.exit(3)
            print("tick", count)
            time.sleep(0.2)
"""
WAITS = {
    "docker": ({"gpu": 1}, "Docker does not have 1 GPU free"),
    "kubernetes": ({"cpu": 9999}, "insufficient cpu"),
    "slurm": ({"sbatch": "--hold"}, "JobHeldUser"),
    "ray": ({"cpu": 50, "autoscale": True}, "waiting for"),
}
# An engine can take a while to start a job, and longer to give up on a silent host.
SLOWLY = {"timeout": 180_000}


@pytest.fixture(autouse=True)
def project(user, monkeypatch):
    monkeypatch.chdir(user.folder)
    return user.folder


@pytest.fixture(autouse=True)
def list_of_runs(visit):
    """Load the page first: Chromium drops its requests when Docker adds a network interface."""
    visit()


def submit(words, backend, name, **options):
    image = {"image": BASE_IMAGE} if backend in CONTAINERS else {}
    return roving.submit(words, on=backend, name=name, **image | options)


def notices(page):
    """Those about the run or the list, and not about one tab."""
    return page.locator(".page > .notices")


def open_tab(page, *names):
    for name in names:
        page.get_by_role("link", name=name, exact=True).click()


@pytest.mark.parametrize("backend", [each for each in REMOTE if each in WAITS])
@pytest.mark.long_on("docker", "ray")
def test_a_pending_run_says_why_and_then_that_it_never_started(backend, page, monkeypatch):
    options, reason = WAITS[backend]
    if backend == "docker":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
        submit("sleep 600", backend, "first", **options)
    submit("true", backend, "waiting", **options)
    row = page.locator("tr.run", has_text="waiting")
    expect(row.locator(".state")).to_have_text("pending", **SLOWLY)
    expect(row).to_contain_text(reason, **SLOWLY)
    open_tab(page, "waiting")
    expect(notices(page)).to_contain_text(reason)
    for tab in ("workers", "logs", "files", "curves"):
        open_tab(page, tab)
        title = f"No {tab.replace('curves', 'metrics')} yet"
        expect(page.locator(".empty")).to_have_text(title + "It is waiting to start.")
    photograph(page, f"pending-{backend}")

    page.get_by_role("button", name="Stop").click()
    page.get_by_role("button", name="Stop run").click()
    expect(page.locator(".title .state")).to_have_text("stopped", **SLOWLY)
    expect(page.locator(".empty")).to_have_text("No metrics" + "It never started.")
    expect(page.locator(".notice")).to_have_count(0)
    photograph(page, f"withdrawn-{backend}")


@contextlib.contextmanager
def silence():
    """Cut off the SSH host, or freeze Kubernetes' API server."""
    if IS_HOSTS_LAB:
        lab("cut", "node2")
        try:
            yield
        finally:
            lab("mend", "node2")
            for engine in ("slurm", "ray"):
                lab("up", engine)
        return
    family = psutil.Process(hub_pid()).children(recursive=True)
    (server,) = [process for process in family if process.name() == "kube-apiserver"]
    server.suspend()
    try:
        yield
    finally:
        server.resume()


@pytest.mark.lab
def test_a_target_that_does_not_answer_is_named_and_holds_up_no_other(page):
    backend, options = ("ssh", {"hosts": "node2"}) if IS_HOSTS_LAB else ("kubernetes", {})
    submit("sh -c 'echo from afar; exec sleep 600'", backend, "far", **options)
    submit("echo from here", "local", "near")
    open_tab(page, "far", "logs")
    expect(page.get_by_role("log")).to_have_text("from afar", **SLOWLY)
    with silence():
        expect(page.locator(".title .state")).to_have_text("unknown", **SLOWLY)
        expect(notices(page)).to_contain_text("It was running when last seen")
        expect(page.locator(".log-status")).not_to_contain_text("Following")
        photograph(page, f"silent-run-{backend}")
        open_tab(page, "Runs")
        expect(notices(page)).to_contain_text(f"Runs on {backend} cannot be checked")
        photograph(page, f"silent-list-{backend}")
        open_tab(page, "near")
        expect(page.get_by_role("log")).to_have_text("from here")
        open_tab(page, "Runs")
    expect(page.locator("tr.run", has_text="far").locator(".state")).to_have_text(
        "running", **SLOWLY
    )
    expect(page.locator(".notice")).to_have_count(0)


@pytest.mark.lab
@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long_on("docker", "slurm", "ray")
def test_a_scripts_training_is_read_in_its_job_and_a_failure_to_save_is_shown(
    backend, user, page, project
):
    user.write("main.py", TRAINS_AND_CANNOT_SAVE)
    python = "python" if backend in CONTAINERS else sys.executable
    run = submit([python, "main.py"], backend, "script", workers_on="local", **to_lend(backend))
    open_tab(page, "script", "logs")
    came_to = page.get_by_role("log").get_by_text("It came to")
    expect(came_to).to_be_attached(**SLOWLY)
    result = f"Evaluation return{came_to.text_content().split()[-1]} ± "
    assert (project / "runs/script").exists() == (backend == "slurm")

    page.get_by_label("Search the whole log").fill("tick")
    page.keyboard.press("Enter")
    count = page.get_by_label("Matches").get_by_role("status").locator("b")
    expect(count).not_to_have_text(count.text_content())
    photograph(page, f"in-job-log-{backend}")
    open_tab(page, "curves")
    summary = page.get_by_label("Summary")
    expect(summary).to_contain_text(result)
    expect(page.locator(".facts")).to_contain_text(re.compile(r"0\.0*[1-9]\d* core-hours"))
    expect(page.locator(".chart", has_text="Training return").first).to_be_visible()
    photograph(page, f"in-job-curves-{backend}")

    page.get_by_role("button", name="Stop").click()
    page.get_by_role("button", name="Stop run").click()
    expect(page.locator(".title .state")).to_have_text("failed", **SLOWLY)
    expect(notices(page)).to_contain_text("status 3 after it was asked to stop")
    assert (run.status().state, run.status().exit_status) == ("failed", 3)
    open_tab(page, "Runs", "script")
    expect(summary).to_contain_text(result, **SLOWLY)
    open_tab(page, "logs")
    expect(page.get_by_role("log")).to_contain_text("No room for the checkpoint", **SLOWLY)
    photograph(page, f"failed-to-save-{backend}")


@pytest.mark.long
@pytest.mark.parametrize("backend", REMOTE)
def test_a_run_that_obeys_stop_is_stopped_and_no_more(backend, page):
    submit("sh -c 'echo ready; sleep 600'", backend, "obeys")
    open_tab(page, "obeys", "logs")
    expect(page.get_by_role("log")).to_have_text("ready", **SLOWLY)
    page.get_by_role("button", name="Stop").click()
    page.get_by_role("button", name="Stop run").click()
    expect(page.locator(".title .state")).to_have_text("stopped", **SLOWLY)
    expect(notices(page)).to_be_empty()
