"""The dashboard's page, in real Chromium."""

import json
import os
import re
import time
from pathlib import Path

import imageio_ffmpeg
from dashboard.browsing import *  # noqa: F403
from dashboard.browsing import photograph
from dashboard.serving import POOL, TOKEN, append_metrics, serving, write_run
from playwright.sync_api import expect
from support import wait_until

import roving
from roving._runs import index

MARKUP = "<img src=x onerror=alert(1)><b>bold"
TALKER = """
import os, sys, time
for word in sys.argv[1:]:
    while not os.path.exists(word):
        time.sleep(0.02)
    print(*(f"{word} {n}" for n in range(100)), sep="\\n", flush=True)
"""


def test_the_token_is_asked_for_and_then_kept_out_of_the_address(client, page):
    write_run("done")
    page.goto(client.url)
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("That is not its token.")).to_be_visible()
    page.goto(f"{client.url}/#token={TOKEN}")
    expect(page.get_by_role("link", name="done")).to_be_visible()
    assert TOKEN not in page.url


def test_a_rejected_form_has_each_error_beside_its_field(page, visit):
    visit()
    page.keyboard.press("n")
    typed = {"Command": "echo hello", "Name": "My Run", "CPUs": "lots", "Memory": "4Q"}
    for label, text in typed.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_role("button", name="Submit run").click()
    for label, error in {"Name": "My-Run", "CPUs": "above 0", "Memory": "4G"}.items():
        field = page.get_by_label(label, exact=True)
        expect(field).to_have_attribute("aria-invalid", "true")
        expect(field).to_have_value(typed[label])
        expect(field.locator("xpath=following-sibling::p[1]")).to_contain_text(error)
    expect(page.locator("[aria-invalid=true]")).to_have_count(3)
    expect(page.get_by_label("Name")).to_be_focused()
    assert not index.entries()

    for label, text in {"Name": "My-Run", "CPUs": "1", "Memory": "900000G"}.items():
        page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("log")).to_have_text("hello")
    expect(page.locator(".title")).to_have_text("My-Run" + "finished")
    expect(page.locator(".notice")).to_contain_text("more than this machine has")


def test_a_slow_refusal_reaches_whoever_has_left_the_form(page, visit):
    held = []
    page.route("**/api/runs*", lambda r: held.append(r) if r.request.post_data else r.continue_())
    visit()
    page.keyboard.press("n")
    page.get_by_label("Command").fill("no-such-program")
    page.keyboard.press("Control+Enter")
    page.get_by_role("link", name="Runs").click()
    expect(page.get_by_text("No runs yet")).to_be_visible()
    expect(page.get_by_text("Submitting…")).to_be_visible()
    held[0].continue_()
    expect(page.locator("#submission")).to_contain_text("no-such-program")
    page.keyboard.press("n")
    expect(page.locator("#command-error")).to_contain_text("no-such-program")


def test_a_log_scale_takes_the_smallest_of_values(page, visit):
    write_run("tiny", [{"step": 1, "loss": 1}, {"step": 2, "loss": 1e-300}])
    visit("tiny")
    page.get_by_label("Log scale").check()
    page.get_by_label("Chart of loss").press("End")
    expect(page.locator(".tip b")).to_have_text("1e-300")


def test_a_live_log_is_followed_until_its_reader_scrolls_up(page, visit, project):
    (project / "talk.py").write_text(TALKER)
    (project / "one").touch()
    roving.submit("python talk.py one two three four", name="talk")
    visit("talk")

    def line(text):
        return page.get_by_role("log").get_by_text(text, exact=True)

    expect(line("one 99")).to_be_in_viewport()
    (project / "two").touch()
    expect(line("two 99")).to_be_in_viewport()
    page.get_by_role("log").press("Home")
    expect(line("one 0")).to_be_in_viewport()
    expect(page.get_by_label("Follow")).not_to_be_checked()
    (project / "three").touch()
    expect(page.locator(".log-status")).to_contain_text("more below")
    expect(line("one 0")).to_be_in_viewport()
    page.get_by_label("Follow").check()
    expect(line("three 99")).to_be_in_viewport()
    expect(page.locator(".lines > div")).to_have_count(300)


def test_a_search_reaches_what_is_not_loaded(page, visit):
    lines = [f"line {n:07} {'.' * 80}" for n in range(100_000)]
    lines[500] = "a Needle (here)"
    write_run("long", log="\n".join(lines))
    visit("long", "logs")
    expect(page.get_by_text("line 0099999")).to_be_in_viewport()
    page.keyboard.press("/")
    page.keyboard.type("needle (\n")
    expect(page.get_by_label("Matches")).to_contain_text("1 matching line in all 9.4 MB")
    page.get_by_role("button", name=lines[500]).click()
    expect(page.locator(".found")).to_have_text(lines[500])
    expect(page.locator(".found mark")).to_be_in_viewport()
    expect(page.get_by_text("line 0000501")).to_be_in_viewport()


def test_runs_are_compared_by_keyboard_alone_and_their_curves_grow(page, visit):
    write_run("a", [{"step": 1, "loss": 5}, {"step": 2, "loss": 4}])
    second = write_run("b", [{"step": 1, "loss": 7}, {"step": 2, "loss": 6}], state="running")
    write_run("c")
    visit()
    expect(page.locator("tr.run")).to_have_count(3)
    page.get_by_role("button", name="Run", exact=True).press("Enter")
    page.keyboard.type("jxjxc")
    expect(page.get_by_role("heading", name="Compare 2 runs")).to_be_visible()
    chart = page.get_by_label("Chart of loss")

    def ends_with(values):
        chart.press("End")
        return chart.locator(".tip b").all_text_contents() == values

    wait_until(lambda: ends_with(["4", "6"]), "both curves")
    append_metrics(second, [{"step": 3, "loss": 1}])
    wait_until(lambda: ends_with(["1"]), "the new point")
    page.keyboard.press("t")
    page.reload()
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    expect(chart.locator("canvas")).to_be_visible()


def test_a_pool_is_scaled_and_stopped(page, visit, project):
    (project / "busy.py").write_text(POOL)
    run = roving.submit("python busy.py", name="busy")
    visit("busy", "workers")
    expect(page.locator(".host header")).to_have_text(
        re.compile(rf"{re.escape(os.uname().nodename)}1 worker · \d+% busy")
    )
    page.get_by_label("Pool size").fill("-1")
    page.keyboard.press("Enter")
    expect(page.locator(".scale .error")).to_contain_text("0 or more")
    page.get_by_label("Pool size").fill("0")
    page.keyboard.press("Enter")
    expect(page.get_by_text("0 of 0 workers running")).to_be_visible()
    page.get_by_label("Pool size").fill("2")
    page.keyboard.press("Enter")
    expect(page.get_by_text("2 of 2 workers running")).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert run.status().state == "running"
    page.get_by_role("button", name="Stop").click()
    page.get_by_role("button", name="Stop run").click()
    expect(page.locator(".title .state")).to_have_text("stopped")
    page.get_by_role("link", name="events").click()
    expect(page.locator(".events p", has_text="The pool was scaled")).to_contain_text(
        ["from 0 workers (paused) to 2 workers", "from 1 worker to 0 workers (paused)"]
    )
    photograph(page, "scaling-events")


def test_each_replica_links_to_its_own_log(page, visit):
    roving.submit("sh -c 'echo I am $RANK; exec sleep 600'", name="group", replicas=2)
    visit("group", "workers")
    expect(page.get_by_text("2 of 2 replicas running")).to_be_visible()
    expect(page.get_by_label("Pool size")).to_be_hidden()
    page.get_by_role("link", name="worker-1").click()
    expect(page.get_by_role("log")).to_have_text("I am 1")
    page.get_by_label("Search the whole log").fill("am")
    page.get_by_role("combobox", name="Log").select_option("Job worker-0")
    expect(page.get_by_role("log")).to_have_text("I am 0")
    expect(page.get_by_label("Search the whole log")).to_have_value("am")


def test_a_running_runs_warning_stands_above_its_tabs(page, visit):
    roving.submit("sleep 600", name="idle")
    event = {"time": time.time(), "level": "warning", "text": "No replica has listened."}
    wait_until(Path("runs/idle").exists, "its folder")
    Path("runs/idle/events.jsonl").write_text(f"{json.dumps(event)}\n")
    visit("idle")
    expect(page.locator(".page > .notices")).to_contain_text(event["text"])


def test_a_video_plays_and_a_checkpoint_is_downloaded(page, visit):
    folder = write_run("filmed")
    (folder / "best.safetensors").write_bytes(b"weights")
    film = imageio_ffmpeg.write_frames(folder / "best.mp4", (32, 32))
    for frame in (None, *(bytes([shade]) * 32 * 32 * 3 for shade in range(8))):
        film.send(frame)
    film.close()
    visit("filmed", "files")
    play = "async (video) => { video.muted = true; await video.play(); return video.videoWidth }"
    assert page.locator("video").evaluate(play) == 32
    with page.expect_download() as download:
        page.get_by_label("Download best.safetensors").click()
    assert download.value.path().read_bytes() == b"weights"


def test_markup_is_text_in_every_tab_and_none_is_wider_than_a_phone(page, visit):
    facts = {"state": "failed", "error": MARKUP, "command": [MARKUP], "settings": {MARKUP: MARKUP}}
    folder = write_run(MARKUP, [{"step": 1, MARKUP: 2}], MARKUP, **facts)
    (folder / MARKUP).touch()
    page.set_viewport_size({"width": 360, "height": 700})

    def shows_text(selector):
        expect(page.locator(selector).filter(has_text=MARKUP).first).to_be_visible()
        assert page.locator("main img, main b:text-is('bold')").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

    visit()
    shows_text("tr.run a")
    page.keyboard.type("j\n")
    shows_text("h1")
    for key, selector in zip("13456", (".chart", ".events", ".lines", ".files", "dd"), strict=True):
        page.keyboard.press(key)
        shows_text(selector)


def test_the_page_says_when_its_server_has_gone_and_recovers(page):
    with serving() as client:
        page.goto(f"{client.url}/#token={TOKEN}")
        expect(page.get_by_text("No runs yet")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    write_run("meanwhile")
    with serving(client.port):
        expect(page.get_by_role("link", name="meanwhile")).to_be_visible()
        expect(page.get_by_role("alert")).to_be_hidden()
