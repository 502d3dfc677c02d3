"""Who may call the dashboard, and which files it will read."""

import os
import re
from importlib import resources
from urllib.parse import urlencode

from dashboard.serving import TOKEN, write_run

from roving._dashboard.guard import Guard, signature
from roving._runs import index


def test_every_call_needs_the_token(client):
    write_run("done")
    run = client.path_of("done")
    reads = "runs", "targets", "calls/1", run, f"{run}/files", f"{run}/log?name=run.json"
    for given in (None, "", "Bearer ", "Bearer wrong", TOKEN, "Bearer é"):
        for path in reads:
            assert client.send(f"/api/{path}", authorization=given).status == 401
        for path in ("runs", f"{run}/stop", f"{run}/scale"):
            assert client.send(f"/api/{path}", {"command": "true"}, authorization=given)[0] == 401
    assert client.send(f"/api/runs?token={TOKEN}", authorization=None).status == 401
    assert not index.entries()


def test_another_sites_name_or_page_is_refused_even_with_the_token(client):
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example", ""):
        assert client.send("/api/runs", host=host).status == 403
        assert client.send("/", host=host).status == 403
    for origin in ("http://other.example", "null", f"http://127.0.0.1:{client.port + 1}"):
        reply = client.send("/api/runs", {"command": "true"}, origin=origin)
        assert reply.status == 403
        assert "access-control-allow-origin" not in reply.headers
    assert not index.entries()
    for host in ("localhost:8000", "[::1]:8000", "127.0.0.1"):  # As a tunnel may leave it.
        assert client.send("/api/runs", host=host, origin=f"http://{host}").status == 200


def test_an_exposed_dashboard_takes_its_own_name_and_addresses_only():
    exposed = Guard(None, TOKEN, "Lab.example", "192.0.2.1")
    assert all(map(exposed._is_ours, ("lab.example:9800", "192.0.2.1:9800")))
    assert not exposed._is_ours("other.example:9800")
    assert not Guard(None, TOKEN, "127.0.0.1", "127.0.0.1")._is_ours("192.0.2.1")


def test_the_page_can_load_nothing_from_elsewhere(client):
    page = client.send("/", authorization=None)
    assert "default-src 'none'; script-src 'self';" in page.headers["content-security-policy"]
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
    for name in re.findall(r'(?:src|href)="([^#"]+)"', page.body.decode()):
        assert client.send(f"/{name}", authorization=None).status == 200
    for file in (resources.files("roving._dashboard") / "assets").iterdir():
        if file.is_file():
            assert not re.search(r"https?://(?!www\.w3\.org/2000/svg)|innerHTML", file.read_text())
    for path in ("/../app.py", "/%2e%2e/app.py", "//api/runs", "/docs"):
        assert client.send(path, authorization=None).status == 404


def test_every_name_that_the_page_imports_is_served(client):
    waiting, seen = ["main.js"], set()
    while waiting:
        source = client.send(f"/{waiting.pop()}", authorization=None).body.decode()
        for names, file in re.findall(r'import \{(.*)\} from "\./(.*?)"', source):
            reply = client.send(f"/{file}", authorization=None)
            assert reply.headers["content-type"].startswith("text/javascript")
            assert all(name.strip() in reply.body.decode() for name in names.split(","))
            waiting += {file} - seen
            seen.add(file)
    assert "constants.js" in seen


def test_nothing_outside_a_runs_folder_is_read(client, project):
    folder = write_run("run", log="inside\n")
    secret = write_run("run-2", [{"private": 1}], log="private\n") / "logs/output-000001.log"
    (folder / "logs/link.log").symlink_to(secret)
    (folder / "door").symlink_to(secret.parent)
    (folder / "loop").symlink_to("loop")
    (folder / "metrics.jsonl").unlink()
    (folder / "metrics.jsonl").symlink_to("../run-2/metrics.jsonl")
    (folder / "latest.log").symlink_to("logs/output-000001.log")
    os.mkfifo(folder / "pipe")
    row = client.runs()["run"]
    run = f"runs/{row['key']}"
    outside = str(secret), f"../run-2/logs/{secret.name}", "logs/link.log", f"door/{secret.name}"
    for name in (*outside, "loop", "pipe", "logs", "a\0b", "x" * 5000):
        client.call(f"{run}/log", name=name, status=404)
        client.call(f"{run}/search", name=name, text="private", status=404)
        query = urlencode({"name": name, "signature": signature(TOKEN, row["key"], name)})
        assert client.send(f"/files/{row['key']}?{query}").status == 404
    for below in ("..", "door", str(project)):
        assert client.call(f"{run}/files", below=below)["files"] == []
    names = [file["name"] for file in client.call(f"{run}/files")["files"]]
    assert names == ["latest.log", "logs/output-000001.log", "run.json"]
    assert client.call(f"{run}/log", name="latest.log")["lines"] == [[0, "inside"]]
    assert client.call(f"{run}/curves")["curves"] == []
    assert row["result"] is None


def test_a_link_opens_one_file_and_only_a_picture_or_video_is_shown(client):
    folder = write_run("run")
    (folder / "best.mp4").write_bytes(b"0123456789")
    (folder / "page.html").write_text("<p>a report</p>")
    (folder / "plot.svg").write_text("<svg/>")
    files = {f["name"]: f["url"] for f in client.call(f"{client.path_of('run')}/files")["files"]}

    def get(url, **headers):
        return client.send(f"/{url}", authorization=None, **headers)

    video = files["best.mp4"]
    assert TOKEN not in video
    assert get(video).headers["content-type"] == "video/mp4"
    for wanted, part in {"2-4": b"234", "7-": b"789", "-2": b"89", "8-99": b"89"}.items():
        assert get(video, range=f"bytes={wanted}")[::2] == (206, part)
    assert get(video, range="bytes=10-").status == 416
    assert get(video.replace("best.mp4", "run.json")).status == 401
    assert get(video.partition("&")[0]).status == 401
    for name in ("page.html", "plot.svg"):
        headers = get(files[name]).headers
        assert headers["content-type"] == "application/octet-stream"
        assert headers["content-disposition"].startswith("attachment")
