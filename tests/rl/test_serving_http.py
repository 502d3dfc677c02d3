"""The server over real connections, with `PolicyClient` and with plain requests."""

import http.client
import json
import math
import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from served import LINE, TOKEN, Desk, listening, self_signed

from roving import RovingError, rl
from roving._errors import UsageError
from roving._web.listener import Address, HttpListener, warn_if_exposed
from roving.rl._serving import client as connections
from roving.rl._serving.app import App


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with listening(Desk(tmp_path_factory.mktemp("server")).service) as url:
        yield url


def request(url, path, body=None, token=TOKEN):
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        is_json = response.headers["content-type"] == "application/json"
        return response.status, (json.loads if is_json else bytes.decode)(response.read())


def test_the_pages_own_examples_play_an_episode(url):
    paths = request(url, "/openapi.json", token=None)[1]["paths"]
    for path in list(paths)[:5]:
        example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
        status, reply = request(url, path, json.dumps(example))
        assert status == 200
    assert reply == {"return": 1, "steps": 2}
    assert request(url, "/start_episode", b"")[1]["episode_id"]


def test_the_page_shows_the_spaces_escaped_and_loads_nothing(tmp_path):
    parts = {"type": "Dict", "spaces": {"<script>'": LINE}}
    desk = Desk(tmp_path, observations=parts, actions={"type": "MultiDiscrete", "nvec": [2, 5]})
    with listening(App(desk.service, TOKEN, "<b>")) as url:
        page = request(url, "/docs", token=None)[1]
        schemas = request(url, "/openapi.json")[1]["components"]["schemas"]
    assert "&lt;script&gt;" in page
    assert not any(text in page for text in ("<script", "<b>", "src=", "://", TOKEN))
    assert schemas["Observation"]["properties"]["<script>'"]["maxItems"] == 1
    assert [part["maximum"] for part in schemas["Action"]["prefixItems"]] == [1, 4]


def test_requests_that_are_turned_down(url):
    def outcome(*arguments, **options):
        status, reply = request(url, *arguments, **options)
        return status, reply.get("code")

    assert outcome("/start_episode", b"{}", token=None) == (401, "unauthorized")
    assert outcome("/status", token=TOKEN[:-1]) == (401, "unauthorized")
    assert outcome("/get_action") == (405, "wrong_method")
    assert outcome("/act", b"{}") == (404, "unknown_path")
    assert outcome("/get_action", b"{") == (400, "not_json")
    full = b"{}".ljust(1 << 20)
    assert outcome("/start_episode", full) == (200, None)
    assert outcome("/start_episode", full + b" ") == (413, "too_large")
    assert outcome("/start_episode", iter([full] * 8)) == (413, "too_large")  # With no length.


def test_a_request_that_offers_an_upgrade_keeps_its_body(url):
    plain = {"Authorization": f"Bearer {TOKEN}"}
    offer = plain | {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c"}
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        for name, headers in (("before", plain), ("offer", offer), ("again", offer), ("z", plain)):
            body = json.dumps({"episode_id": name}).rjust(500_000)
            connection.request("POST", "/start_episode", body, headers)
            assert json.load(connection.getresponse())["episode_id"] == name


def test_endless_headers_are_cut_off(url):
    place = "127.0.0.1", int(url.rpartition(":")[2])
    with socket.create_connection(place, 60) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET / HTTP/1.1\r\nCookie: " + b"a" * (32 << 20))
    assert request(url, "/status")[0] == 200


def test_threads_share_a_client(tmp_path, monkeypatch):
    desk = Desk(tmp_path, batch_steps=200)
    monkeypatch.setenv("ROVING_TOKEN", TOKEN)

    def play(number):
        episode = client.start_episode()
        for _ in range(25):
            assert client.get_action(episode, np.float32([number])) in (0, 1)
            client.log_returns(episode, np.float32(number))
            client.log_returns(episode, 0.5)
        client.end_episode(episode, np.zeros(1))

    with listening(desk.service) as url, ThreadPoolExecutor(8) as threads:
        client = pickle.loads(pickle.dumps(rl.PolicyClient(url)))
        list(threads.map(play, range(8)))
    steps = desk.clients.take().steps
    assert steps.valid.all()
    assert (steps.rewards == steps.observations[:-1, :, 0] + 0.5).all()


def test_a_call_whose_reply_is_lost_is_sent_again_and_counts_once(tmp_path):
    desk, paths = Desk(tmp_path), []
    app = App(desk.service, TOKEN, "")

    async def lossy(scope, receive, send):
        async def break_off(message):
            if message["type"] == "http.response.start":
                await send(message)  # The body never follows, so the connection is closed.

        paths.append(scope["path"])
        await app(scope, receive, break_off if len(paths) % 2 else send)

    with listening(lossy) as url, rl.PolicyClient(url, TOKEN) as client:
        episode = client.start_episode("mine")
        for seen in range(8):
            client.log_action(episode, [seen], np.int64(1))
            client.log_returns(episode, 1)
        client.end_episode(episode, [8], truncated=np.True_)
    assert len(paths) == 20
    assert [(each.reward, each.steps) for each in desk.clients.take().episodes] == [(8, 8)]
    assert desk.clients.buffer.size == 0


def test_a_call_that_meets_silence_is_sent_again(url, monkeypatch):
    pauses, post_once = [], connections.Connections._post_once

    def silent_at_first(*arguments):
        if pauses:
            return post_once(*arguments)
        pauses.append(connections._SECONDS_FOR_A_REPLY)
        raise TimeoutError

    clock = SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append)
    monkeypatch.setattr(connections, "time", clock)
    monkeypatch.setattr(connections.Connections, "_post_once", silent_at_first)
    with rl.PolicyClient(url, TOKEN) as client:
        assert client.start_episode("patient") == "patient"


def test_a_full_server_is_a_refusal_once_the_retries_are_over(tmp_path):
    desk = Desk(tmp_path, max_open_episodes=1)
    with listening(desk.service) as url, rl.PolicyClient(url, TOKEN, retry_seconds=0) as client:
        client.start_episode()
        with pytest.raises(UsageError, match="max_open_episodes"):
            client.start_episode()


def test_a_clients_mistakes_leave_its_episode_as_it_was(tmp_path):
    desk = Desk(tmp_path, actions={"type": "Box", "shape": [2], "low": -1, "high": 1})
    with listening(desk.service) as url, rl.PolicyClient(url, TOKEN) as client:
        episode = client.start_episode()
        action = client.get_action(episode, [0])
        assert (action.dtype, action.shape) == (np.float32, (2,))
        client.log_returns(episode, 2)
        for reward in (math.nan, 1e9, "1", None):
            with pytest.raises(UsageError, match="reward cannot be"):
                client.log_returns(episode, reward)
        for observation, words in (([math.nan], "NaN"), ([1, 2], "shape"), (object(), "object")):
            with pytest.raises(UsageError, match=words):
                client.get_action(episode, observation)
        with pytest.raises(UsageError, match="open already"):
            rl.PolicyClient(url, TOKEN).start_episode(episode)
        with pytest.raises(UsageError, match="token is wrong"):
            rl.PolicyClient(url, "guess").start_episode()
        client.end_episode(episode, None)
        with pytest.raises(rl.EpisodeLost):
            client.end_episode(episode, None)
    desk.play("rest", 0, 7)
    assert desk.clients.take().episodes[0][:2] == (2, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda url: rl.PolicyClient(url, "local", 5.0, None),
        lambda url: rl.PolicyClient(url, "remote", None),
        lambda url: rl.PolicyClient(address=url, inference_mode="local", update_interval=1),
        lambda url: rl.PolicyClient(url, TOKEN, inference_mode="remote", update_interval=None),
        lambda url: rl.PolicyClient(url=url, token=TOKEN),
    ],
)
def test_a_client_is_made_as_for_rllib_or_with_a_token(url, make, monkeypatch):
    monkeypatch.setenv("ROVING_TOKEN", TOKEN)
    with pickle.loads(pickle.dumps(make(url))) as client:
        assert (client.address, client.local) == (url, False)
        assert client.get_action(client.start_episode(), [0]) in (0, 1)


def test_a_token_that_reads_as_a_mode_is_still_a_token(tmp_path, monkeypatch):
    monkeypatch.delenv("ROVING_TOKEN", raising=False)
    app = App(Desk(tmp_path).service, "local", "")
    with listening(app) as url, rl.PolicyClient(url, "local") as client:
        assert client.start_episode("a") == "a"


def test_rllibs_calls_give_the_learner_the_same_steps(tmp_path):
    def learnt(play):
        desk = Desk(tmp_path)
        with listening(desk.service) as url, rl.PolicyClient(url, TOKEN) as client:
            for first in (0, 10, 20, 30):
                play(client, first)
        rollout = desk.clients.take()
        return [episode[:2] for episode in rollout.episodes], rollout.steps

    def as_in_the_manual(client, first):
        episode = client.start_episode()
        for seen in (first, first + 1):
            client.log_action(episode, [seen], 1)
            client.log_returns(episode, seen)
        client.end_episode(episode, [first + 2], truncated=first == 0)

    def as_for_rllib(client, first):
        client.update_policy_weights()
        assert client.start_episode(episode_id=first, training_enabled=1) == first
        client.log_action(episode_id=first, observation=[first], action=1)
        client.log_returns(first, first, {"TimeLimit.truncated": True, "world": object()}, None)
        client.log_action(first, [first + 1], 1)
        info = {"TimeLimit.truncated": first < 20}
        client.log_returns(episode_id=first, reward=first + 1, info=info, multiagent_done_dict=None)
        ending = {"truncated": False} if first == 10 else {}
        client.end_episode(episode_id=first, observation=[first + 2], **ending)

    episodes, steps = learnt(as_for_rllib)
    assert episodes[:2] == [(1, 2), (21, 2)]
    np.testing.assert_equal((episodes, steps), learnt(as_in_the_manual))


def test_several_episodes_get_their_actions_in_one_call(tmp_path):
    desk = Desk(tmp_path, actions={"type": "Box", "shape": [1], "low": -1, "high": 1})
    with listening(desk.service) as url, rl.PolicyClient(url, TOKEN) as client:
        a, b = (client.start_episode(training_enabled=False) for _ in "ab")
        actions = client.get_action([a, b], {b: [-1], a: [1]})
        assert actions[a] == client.get_action(a, [1]) != actions[b] == client.get_action(b, [-1])
        with pytest.raises(UsageError, match="has each id"):
            client.get_action([a, b], {a: [1]})
        with pytest.raises(UsageError, match="shape"):
            client.get_action([a, b], {a: [1], b: [1, 2]})
        with pytest.raises(rl.EpisodeLost):  # It has had an action that no one took.
            client.get_action(a, [1])
        assert client.get_action(b, [-1]) == actions[b]


def test_what_only_rllib_does_is_refused_by_name(url):
    for name, options in (
        ("inference_mode", {"inference_mode": "near"}),
        ("update_interval", {"update_interval": None}),
        ("update_interval", {"inference_mode": "local", "update_interval": 0}),
        ("session", {"session": object()}),
        ("address", {"address": url}),
        ("token", {"token": TOKEN}),
    ):
        with pytest.raises(UsageError, match=name):
            rl.PolicyClient(url, TOKEN, **options)
    with rl.PolicyClient(url, TOKEN) as client:
        episode = client.start_episode()
        for name, arguments in (
            ("multiagent_done_dict", (1, None, {"__all__": False})),
            ("dict as reward", ({"left": 1},)),
            ("training_enabled", (1, {"training_enabled": False})),
        ):
            with pytest.raises(UsageError, match=name):
                client.log_returns(episode, *arguments)
        with pytest.raises(UsageError, match="training_enabled cannot be 'False'"):
            client.start_episode(training_enabled="False")
        with pytest.raises(UsageError, match="episode_id cannot be"):
            client.start_episode(["a", "b"])


def test_a_client_gives_up_on_a_port_that_never_answers():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(RovingError, match=f"No answer from {url} in 0.05 s"):
            rl.PolicyClient(url, retry_seconds=0.05).start_episode()
    with pytest.raises(UsageError, match="such as http://"):
        rl.PolicyClient("localhost:9900")


def test_a_client_needs_no_extra(url):
    source = f"""if True:
        import sys
        sys.modules.update(dict.fromkeys(["numpy", "gymnasium", "jax", "uvicorn"]))
        from roving import rl
        client = rl.PolicyClient({url!r}, {TOKEN!r})
        assert client.get_action(client.start_episode(), [0.5]) in (0, 1)
    """
    subprocess.run([sys.executable, "-c", source], check=True)


def test_tls_is_verified(tmp_path):
    certificate, key = self_signed(tmp_path)
    with listening(Desk(tmp_path).service, certificate=certificate, key=key) as url:
        with rl.PolicyClient(url, TOKEN, ca_file=certificate) as client:
            assert client.start_episode("a") == "a"
        with pytest.raises(RovingError, match="not trusted"):
            rl.PolicyClient(url, TOKEN).start_episode()
    with pytest.raises(UsageError, match="--tls-key"):
        HttpListener(Address("127.0.0.1", 0, certificate))


def test_a_port_in_use_is_refused(url):
    with pytest.raises(UsageError, match="another --port"):
        HttpListener(Address("127.0.0.1", int(url.rpartition(":")[2])))


def test_only_plain_http_beyond_loopback_is_warned_of(monkeypatch):
    monkeypatch.setattr("roving._web.listener.notices.warning", (said := []).append)
    for ip, has_tls in (("127.0.0.1", False), ("::1", False), ("0.0.0.0", True), ("::", False)):
        warn_if_exposed(ip, has_tls)
    assert [warning.partition(" without")[0] for warning in said] == ["Listening on ::"]
