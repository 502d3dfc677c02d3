"""Action masks and images in a Dict, as the server takes them."""

import json
from urllib.request import urlopen

import numpy as np
import pytest
from served import LINE, TOKEN, Desk, listening

from roving import UsageError, rl
from roving.rl._policy.flat import unpacked
from roving.rl._serving.requests import RequestError

pytestmark = pytest.mark.pure

FOUR = {"type": "Discrete", "n": 4}
WITH_KEY = {"type": "Dict", "spaces": {"action_mask": {"type": "MultiBinary", "n": 4}, "x": LINE}}


@pytest.mark.parametrize("algorithm", ["ppo", "apex"])
def test_clients_get_allowed_actions_and_the_learner_gets_their_masks(algorithm, tmp_path):
    desk = Desk(tmp_path, algorithm, actions={"type": "Discrete", "n": 40}, mask=True)
    masks = np.eye(40, dtype=np.int8)[3:12]
    with listening(desk.service) as url, rl.PolicyClient(url, token=TOKEN) as client:
        episode = client.start_episode()
        actions = [client.get_action(episode, [0], mask=mask) for mask in masks[:7]]
        assert actions == list(range(3, 10))
        assert client.get_action([episode], {episode: [0]}, mask={episode: masks[7]})[episode] == 10
        with pytest.raises(UsageError, match="needs an action mask"):
            client.get_action(episode, [0])
        with pytest.raises(UsageError, match="its mask forbids"):
            client.log_action(episode, [0], 0, mask=masks[8])
        client.end_episode(episode, [0], truncated=True, mask=masks[8])
    steps = desk.clients.take().steps
    assert steps.observations[..., 1:].argmax(axis=-1).T.tolist() == [
        [3, 4, 5, 6, 7],
        [7, 8, 9, 10, 11],
    ]
    assert not steps.log_probs.any()


def test_a_mask_in_the_observation_may_be_empty_only_at_the_end(tmp_path):
    desk = Desk(tmp_path, observations=WITH_KEY, actions=FOUR)
    desk("start_episode")
    allowed, empty = ({"x": [0], "action_mask": [0, 0, last, 0]} for last in (1, 0))
    assert desk("get_action", observation=allowed) == {"action": 2}
    with pytest.raises(RequestError, match="allows no action"):
        desk("get_action", observation=empty)
    with pytest.raises(RequestError, match="Leave out mask"):
        desk("get_action", observation=allowed, mask=[1, 1, 1, 1])
    assert desk("end_episode", observation=empty)["steps"] == 1


@pytest.mark.parametrize("mask", [[1, 1], [1, 2, 0, 0], "1111", [1, None, 1, 1], {}, [], [[1], 1]])
def test_a_wrong_mask_is_refused(mask, tmp_path):
    desk = Desk(tmp_path, actions=FOUR, mask=True)
    desk("start_episode")
    with pytest.raises(RequestError, match="Give a list of 4 numbers"):
        desk("get_action", observation=[0], mask=mask)


def test_a_mask_is_refused_where_it_would_be_ignored(tmp_path):
    desk = Desk(tmp_path)
    desk("start_episode")
    with pytest.raises(RequestError, match="has no action mask"):
        desk("get_action", observation=[0], mask=[1, 0])


@pytest.mark.parametrize("spaces", [{"mask": True}, {"observations": WITH_KEY}])
def test_the_pages_examples_have_a_mask_that_serves(spaces, tmp_path):
    desk = Desk(tmp_path, actions=FOUR, **spaces)
    with listening(desk.service) as url, urlopen(f"{url}/openapi.json", timeout=60) as page:
        paths = json.load(page)["paths"]
    for path in list(paths)[:5]:
        content = paths[path]["post"]["requestBody"]["content"]["application/json"]
        reply = desk(path[1:], **content["example"])
    assert reply["steps"] == 2


def test_an_image_in_a_dict_waits_for_the_learner_as_bytes(tmp_path):
    parts = {"eye": {"type": "Box", "shape": [8, 8], "dtype": "uint8"}, "x": LINE}
    desk = Desk(tmp_path, observations={"type": "Dict", "spaces": parts})
    desk("start_episode")
    for _ in range(9):
        desk("get_action", observation={"eye": [[200] * 8] * 8, "x": [-0.25]})
    rows = desk.clients.take().steps.observations
    assert rows[0, 0].nbytes == 64 + 4
    assert unpacked(desk.config.environment.observations, rows)[0, 0, -2:].tolist() == [200, -0.25]
