"""Which run won, and why: the list, a sweep's page and a comparison, in real Chromium."""

import json
import os
import re
from pathlib import Path

import pytest
from commands import roving
from dashboard.browsing import *  # noqa: F403
from dashboard.serving import write_run, write_sweep, write_training
from playwright.sync_api import expect
from support import wait_until
from sweeps.test_controllers import SSH

from roving._runs.record import read_metrics

MARKUP = "<img src=x onerror=alert(1)>"
# Wide noise spoils the training episodes, and not the policy.
OPPOSITES = {"timid": ["--set=step_size=0.002"], "noisy": ["--set=noise_std=0.5", "--seed=3"]}
FIT = """
import json, os, sys
size, seed = map(int, sys.argv[1:])
loss = {10: [1, 9], 2: [4, 2], 3: [7, 8]}[size][seed]
with open(os.environ["ROVING_RUN_DIR"] + "/metrics.jsonl", "a") as file:
    print(json.dumps({"step": 1, "loss": 20, "speed": size}), file=file)
    print(json.dumps({"step": 2, "loss": loss, "speed": size}), file=file)
sys.exit(loss == 8)
"""
HELD = """
import os, sys, time, roving
while os.path.exists(sys.argv[2]):
    time.sleep(0.05)
roving.log(score=10 * int(sys.argv[1]))
"""


def column(page, kind):
    return page.locator(f"td.{kind}-cell")


def names(page):
    return page.locator("td.name-cell a")


def tip_at(chart, key, wanted):
    def shows():
        chart.press(key)
        return chart.locator(".tip :is(b, em)").all_text_contents() == wanted

    chart.scroll_into_view_if_needed()
    wait_until(shows, f"the chart to show {wanted}")


def test_trainings_are_ranked_as_the_terminal_has_them(page, visit):
    printed, last_training_return = {}, {}
    for name, options in OPPOSITES.items():
        words = "--steps=3000", "--workers=1", "--set=eval_every=2", *options
        said = roving("train", "ars", "CartPole-v1", f"--name={name}", *words).stdout
        printed[name] = re.search(r"Evaluation return: (.*) \(", said)[1]
        lines = read_metrics(Path("runs", name, "metrics.jsonl"))
        last_training_return[name] = lines[-1]["return_mean"]
    ranked = sorted(printed, key=lambda name: -float(printed[name].split()[0]))
    assert ranked != sorted(printed, key=lambda name: -last_training_return[name])
    results = [f"{printed[name]}Evaluation return" for name in ranked]

    visit()
    page.get_by_role("button", name="Result").click()
    expect(names(page)).to_have_text(ranked)
    expect(column(page, "result")).to_have_text(results)
    page.get_by_role("button", name="Result").click()
    expect(names(page)).to_have_text(ranked[::-1])

    page.get_by_label("Select all").check()
    page.get_by_role("button", name="Compare").click()
    expect(column(page, "name")).to_have_text([f"{ranked[0]}Best", ranked[1]])
    expect(column(page, "result")).to_have_text(results)
    expect(page.locator("th.value-cell")).to_have_text(["seed", "noise_std", "step_size"])
    expect(page.locator("tr.run", has_text="timid")).to_contain_text("0.002")
    expect(page.locator(".chart h2").nth(0)).to_have_text("Evaluation return")
    expect(page.locator(".chart h2").nth(1)).to_have_text("Training return")
    expect(page.get_by_text("return_mean")).to_have_count(0)


def test_a_sweep_is_one_row_and_is_ranked_as_the_terminal_has_it(page, visit, project):
    (project / "fit.py").write_text(FIT)
    grid = "--grid=size=10,2,3", "--grid=seed=0,1", "--metric=loss", "--lowest", "--over=seed"
    words = "sweep", "--name=fits", *grid, "--json", "--", "python", "fit.py", "{size}", "{seed}"
    printed = json.loads(roving(*words, status=1).stdout)
    groups, runs = printed["groups"], printed["runs"]
    assert [group["mean"] for group in groups] == [3, 5, 7]

    visit()
    expect(column(page, "name")).to_have_text([re.compile("fits" + "Sweep of 6 runs")])
    expect(column(page, "result")).to_have_text("3 ± 1.414" + "loss")
    expect(column(page, "state")).to_contain_text("1 failed, 5 finished")
    names(page).click()
    expect(page.locator(".winner")).to_contain_text("size=2")
    expect(column(page, "value")).to_have_text([group["parameters"]["size"] for group in groups])
    expect(column(page, "result").locator("b")).to_have_text([f"{g['mean']:g}" for g in groups])
    expect(column(page, "seeds").last).to_contain_text("1 of 2 runs")

    curves = page.get_by_label("Chart of loss")
    tip_at(curves, "End", ["3", "2 to 4", "5", "1 to 9", "7"])
    page.get_by_role("button", name="Curve of size=10").click()
    tip_at(curves, "End", ["3", "2 to 4", "7"])

    page.get_by_label("Mean over").select_option("nothing")
    expect(names(page)).to_have_text([run["run"] for run in runs])
    expect(column(page, "result")).to_have_text([str(run["result"]) for run in runs])
    dots = page.get_by_label("Result against size")
    tip_at(dots, "Home", ["1", "10", "0"])
    dots.press("Enter")
    expect(page.locator("h1")).to_have_text(runs[0]["run"])

    page.go_back()
    page.get_by_label("Rank by").select_option("speed")
    page.get_by_label("Lowest first").uncheck()
    expect(column(page, "result")).to_have_text(["10", "10", "3", "2", "2", "3"])
    expect(column(page, "rank")).to_have_text(["1", "1", "3", "4", "4", "6"])


@pytest.mark.long
def test_a_detached_sweep_is_followed_and_fetched(
    page, visit, monkeypatch, request, tmp_path_factory
):
    """The SSH host is this very machine."""
    outside = tmp_path_factory.mktemp("outside")
    (outside / "ssh").write_text(SSH)
    (outside / "ssh").chmod(0o700)
    monkeypatch.setenv("PATH", f"{outside}:{os.environ['PATH']}")
    Path("roving.toml").write_text(f'[targets.ssh]\nhosts = ["near"]\njob_folder = "{outside}"\n')
    Path("trial.py").write_text(HELD)
    (hold := outside / "hold").touch()
    request.addfinalizer(lambda: hold.unlink(missing_ok=True))
    words = "--on=ssh", "--name=s", "--parallel=1", "--grid=n=1,2", "--metric=score", "--detach"
    roving("sweep", *words, "python", "trial.py", "{n}", hold)
    visit("s")
    expect(column(page, "state")).to_have_text(["running", "waiting"])
    hold.unlink()
    expect(page.locator(".title .state")).to_have_text("finished")
    expect(page.get_by_text("without 2 finished runs")).to_be_visible()
    page.get_by_role("button", name="Fetch results").click()
    expect(column(page, "result")).to_have_text(["20", "10"])
    expect(page.get_by_role("button", name="Fetch results")).to_be_hidden()


def test_games_are_ranked_by_rating_and_unfinished_runs_come_last(page, visit):
    write_training("lucky", 0.1, {"return_mean": 1, "rating": 410.2, "win_rate": 1})
    write_training("strong", 0, {"return_mean": 0.9, "rating": 1204.7, "win_rate": 0.95})
    write_training("stopped", 5000, state="stopped")
    write_run("silent")
    visit()
    page.get_by_role("button", name="Result").click()
    expect(names(page)).to_have_text(["strong", "lucky", "stopped", "silent"])
    results = "1,205" + "Rating", "410" + "Rating", "5,000.0" + "Latest training return", ""
    expect(column(page, "result")).to_have_text(list(results))


def test_columns_are_chosen_and_kept(client, page, visit):
    for name, rate in {"a": "1e-2", "b": "3e-3", "c": "0.1"}.items():
        write_run(name, [{"loss": 1, "heat": 7}], command=["python", "fit.py", "--lr", rate])
    visit()
    page.get_by_role("button", name="Columns").click()
    page.get_by_role("checkbox", name="Target").uncheck()
    page.get_by_role("checkbox", name="heat").check()
    page.get_by_label("Find a column").fill("lr")
    page.get_by_role("checkbox", name="--lr").check()
    page.goto(f"{client.url}/#/?sort=setting:--lr")
    page.reload()
    expect(page.locator("th")).to_have_text(
        ["", "Run", "Result", "heat", "--lr", "State", "Started"]
    )
    expect(column(page, "value")).to_have_text(["7", "3e-3", "7", "1e-2", "7", "0.1"])


def test_a_selection_is_extended_or_cleared_in_one_step(page, visit):
    for number in range(12):
        write_run(f"run-{number}")
    write_sweep("sweep", [({"n": "1"}, [{"loss": 2}]), ({"n": "2"}, [{"loss": 3}])], metric="loss")
    visit()
    page.get_by_role("button", name="Run", exact=True).click()
    compare = page.get_by_role("button", name="Compare")
    page.get_by_label("Select run-2").click()
    page.get_by_label("Select run-5").click(modifiers=["Shift"])
    expect(compare).to_have_text("Compare4")
    page.get_by_label("Select the first 10").click()
    expect(compare).to_have_text("Compare10")
    page.get_by_role("button", name="Clear the selection").click()
    expect(page.locator("tr :checked")).to_have_count(0)

    page.get_by_label("Select run-11").click()
    page.get_by_label("Select the best of sweep").click()
    compare.click()
    expect(names(page)).to_have_text(["sweep/n=2", "run-11"])
    page.reload()
    expect(names(page)).to_have_text(["sweep/n=2", "run-11"])
    page.get_by_role("link", name="Add or remove runs").click()
    page.get_by_label("Select run-0").click()
    expect(compare).to_have_text("Compare3")


def test_escape_clears_a_sweeps_filter_and_the_lists(page, visit):
    write_run("other")
    write_sweep("s", [({"n": n}, [{"loss": 1}]) for n in ("1", "10")], metric="loss")
    visit()
    for text in ("oth", "n=1"):
        expect(names(page)).to_have_count(2)
        page.get_by_role("searchbox").fill(text)
        expect(names(page)).to_have_count(1)
        page.keyboard.press("Escape")
        expect(names(page)).to_have_count(2)
        assert "text=" not in page.url
        page.get_by_role("link", name=re.compile("^s(-0)?$")).click()
        expect(page.locator("h1")).not_to_have_text("Runs")


def test_a_narrow_window_keeps_the_result_and_markup_is_text(page, visit):
    write_training("n" * 80, 20, {"return_mean": 237.4}, settings={MARKUP: MARKUP})
    runs = [({"word": MARKUP + letter, "seed": "0"}, [{"step": 1, MARKUP: 61}]) for letter in "ab"]
    write_sweep(MARKUP, runs, metric=MARKUP)
    page.set_viewport_size({"width": 360, "height": 900})

    def shows(value):
        expect(column(page, "result").get_by_text(value).first).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator("main img").count() == 0

    visit()
    shows("237.4")
    page.get_by_label("Select all").check()
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator(".legend")).to_contain_text(MARKUP)
    shows("61")
    page.get_by_role("button", name="Compare").click()
    shows("237.4")
