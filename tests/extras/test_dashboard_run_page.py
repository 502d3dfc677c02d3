"""What a run's page and the form say as things change under them, in real Chromium."""

import re
import shutil
import subprocess
import sys

import pytest
from dashboard.browsing import *  # noqa: F403
from dashboard.browsing import photograph
from dashboard.serving import write_run
from playwright.sync_api import expect

import roving
from roving._runs import index

TWO_TRAININGS = """
import roving
from roving import rl
if __name__ == "__main__":
    for seed, place in enumerate([{"name": "first"}, {"out": "results/second"}]):
        small = {"steps": 300, "directions": 4, "workers": 1}
        result = rl.train("ars", "CartPole-v1", seed=seed, **small, **place)
        print(f"{result.return_mean:.1f}")
    roving.log(step=1, own=5)
"""


def open_tab(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def test_a_script_shows_each_of_its_trainings_wherever_they_are(page, visit, project):
    (project / "main.py").write_text(TWO_TRAININGS)
    run = roving.submit([sys.executable, "main.py"], name="script")
    run.result()
    first, second = run.logs().split()[-2:]
    assert first != second
    visit("script", "curves")
    summary = page.get_by_label("Summary")
    expect(summary).to_contain_text(f"Evaluation return{second} ± ")
    expect(page.locator(".facts")).to_contain_text(f"{run.status().core_hours:.4f} core-hours")
    expect(page.locator(".chart", has_text="Training return").first).to_be_visible()
    photograph(page, "script-curves")

    summary.get_by_label("Training").select_option("first")
    expect(summary).to_contain_text(f"Evaluation return{first} ± ")
    open_tab(page, "details")
    expect(page.locator(".details")).to_contain_text("algorithm" + "ars")
    expect(page.locator(".details")).to_contain_text("seed" + "0")
    photograph(page, "script-details")
    open_tab(page, "files")
    with page.expect_download() as download:
        page.get_by_label("Download first: best.safetensors").click()
    best = project / "runs/first/best.safetensors"
    assert download.value.path().read_bytes() == best.read_bytes()
    photograph(page, "script-files")

    open_tab(page, "curves")
    summary.get_by_label("Training").select_option("The script's own metrics")
    page.reload()
    expect(page.locator(".chart h2")).to_have_text(["own"])

    for link in ("Runs", "first", "logs"):
        open_tab(page, link)
    page.locator(".empty").get_by_role("link", name="script").click()
    expect(page.get_by_role("log")).to_contain_text(second)


def test_self_play_shows_its_rating_and_how_it_does_against_random_play(page, visit):
    lines = [
        {"iteration": n, "steps": 64 * n, "failed_episodes": 0, "return_mean": 0, "opponents": n}
        | {"rating": 100 * n, "win_rate": 0.6 + n / 10, "eval_return_mean": 0.5}
        for n in (1, 2, 3)
    ]
    result = {"iteration": 2, "return_mean": 0.6, "rating": 200.4, "win_rate": 0.81}
    write_run("game", lines, algorithm="ppo", result=result)
    visit("game")
    summary = page.get_by_label("Summary")
    expect(summary.locator("dt")).to_have_text(["Rating", "Won against random play", "Steps"])
    expect(summary.locator(".value")).to_have_text(["200", "81.0%", "192"])
    expect(page.locator(".chart h2").first).to_contain_text(re.compile("rating", re.IGNORECASE))
    photograph(page, "self-play")


def test_a_training_in_a_terminal_has_its_log(page, visit):
    words = "train", "ars", "CartPole-v1", "--name=pole", "--steps=300", "--workers=1"
    done = subprocess.run([sys.executable, "-m", "roving", *words], capture_output=True, text=True)
    visit("pole", "logs")
    expect(page.locator(".lines > div")).to_have_text((done.stderr + done.stdout).splitlines())
    photograph(page, "terminal-log")


def test_a_failure_to_save_is_no_clean_stop_and_empty_tabs_say_that_it_has_ended(page, visit):
    script = "trap 'exit 3' TERM; echo ready; while :; do sleep 0.05; done"
    roving.submit(["sh", "-c", script], name="saver")
    visit("saver", "logs")
    expect(page.get_by_role("log")).to_have_text("ready")
    open_tab(page, "curves")
    expect(page.locator(".empty h2")).to_have_text("No metrics yet")
    page.get_by_role("button", name="Stop").click()
    page.get_by_role("button", name="Stop run").click()
    expect(page.locator(".title .state")).to_have_text("failed")
    expect(page.locator(".notice")).to_contain_text("status 3 after it was asked to stop")
    expect(page.locator(".empty h2")).to_have_text("No metrics")
    photograph(page, "failed-to-save")
    open_tab(page, "events")
    expect(page.locator(".events li").first).to_contain_text("Failed with status 3.")


def test_a_run_that_follows_another_can_be_stopped_and_its_follower_says_why(page, visit):
    first = roving.submit("sleep 600", name="first")
    second = roving.submit("true", name="second", after=first)
    roving.submit("true", name="third", after=second)
    visit("second")
    expect(page.locator(".notice")).to_have_text("Pending: it waits for first")
    page.get_by_role("button", name="Stop").click()
    page.get_by_role("button", name="Stop run").click()
    expect(page.locator(".empty p")).to_have_text("It never started.")
    open_tab(page, "Runs")
    open_tab(page, "third")
    expect(page.locator(".title .state")).to_have_text("cancelled")
    expect(page.locator(".notice")).to_have_text(re.compile(r"^It was to follow second[^.]*\.$"))
    expect(page.locator(".empty p")).to_have_text("It never started.")
    photograph(page, "cancelled")


def test_escape_clears_each_search_with_its_filter(page, visit):
    write_run("one", [{"step": 1, "loss": 5, "accuracy": 1}], log="a needle\nhay\n")
    write_run("two")

    def filters(text, things, fewer, all):
        expect(page.locator(things)).to_have_count(all)
        page.keyboard.press("/")
        page.keyboard.type(f"{text}\n")
        expect(page.locator(things)).to_have_count(fewer)
        page.keyboard.press("Escape")
        expect(page.get_by_role("searchbox")).to_have_value("")
        expect(page.locator(things)).to_have_count(all)
        assert text not in page.url

    visit()
    expect(page.locator("tr.run")).to_have_count(2)
    page.keyboard.press("a")
    filters("two", "tr.run", 1, 2)
    expect(page.locator("tr.run :checked")).to_have_count(2)
    page.keyboard.press("Escape")
    expect(page.locator("tr.run :checked")).to_have_count(0)
    open_tab(page, "one")
    filters("loss", ".chart", 1, 2)
    open_tab(page, "logs")
    expect(page.get_by_role("log")).to_contain_text("hay")
    filters("needle", "mark", 2, 0)


def test_a_search_counts_each_new_match_once(page, visit):
    log = write_run("live", log="error 1\nerror 2, unfinis", state="running")
    log /= "logs/output-000001.log"
    visit("live", "logs")
    page.get_by_label("Search the whole log").fill("error")
    page.keyboard.press("Enter")
    matches = page.get_by_label("Matches")

    def add(text, count):
        with log.open("a") as file:
            file.write(text)
        expect(matches.get_by_role("status")).to_contain_text(f"{count:,} matching lines in all")

    add("", 2)
    add("hed\nfine\nerror 3\nerr", 3)
    add("or 4\n", 4)
    expect(matches.get_by_role("listitem")).to_have_text(
        ["error 4", "error 3", "error 2, unfinished", "error 1"]
    )
    add("error again\n" * 1500, 1504)
    expect(matches).to_contain_text("1,303 more lines here")
    expect(matches.get_by_role("listitem")).to_have_count(201)
    log.write_text("error 5\n")
    expect(matches.get_by_role("listitem")).to_have_text(["error 5"])


def test_a_deleted_folder_says_so(page, visit, project):
    roving.submit("echo hello", name="listed").result()
    unlisted = write_run("unlisted", log="hello\n")
    visit("listed", "logs")
    expect(page.get_by_role("log")).to_have_text("hello")
    shutil.rmtree(project / "runs/listed")
    expect(page.locator(".empty")).to_contain_text("where they would be, is not there")
    expect(page.locator(".notice")).to_have_text([re.compile("Its folder has been deleted")])
    photograph(page, "deleted")
    open_tab(page, "Runs")
    expect(page.locator("tr.run", has_text="echo hello")).to_contain_text("has been deleted")

    open_tab(page, "unlisted")
    expect(page.get_by_role("heading", name="unlisted")).to_be_visible()
    moved = unlisted.rename(project / "aside")
    expect(page.locator("main")).to_contain_text("unlisted is gone" + "Its folder has been deleted")
    photograph(page, "gone")
    moved.rename(unlisted)
    open_tab(page, "logs")
    expect(page.get_by_role("log")).to_have_text("hello")


@pytest.mark.parametrize("is_default", [False, True])
def test_a_target_that_has_gone_stays_chosen_and_is_refused(page, visit, project, is_default):
    default = 'backend = "mine"\n' if is_default else ""
    (project / "roving.toml").write_text(f'{default}[targets.mine]\nbackend = "local"\n')
    visit()
    page.keyboard.press("n")
    target = page.get_by_label("Target")
    if not is_default:
        target.select_option("mine")
    expect(target).to_have_value("mine")
    page.get_by_label("Command").fill("true")
    (project / "roving.toml").unlink()
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")  # It asks at once.
    expect(page.locator("#target-error")).to_contain_text("mine is no longer a target")
    photograph(page, "target-gone")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_text("Nothing was submitted.")).to_be_visible()
    open_tab(page, "Runs")
    page.keyboard.press("n")
    expect(target).to_have_value("mine")
    assert not index.entries()
