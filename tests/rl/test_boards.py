"""The fast forms of tic-tac-toe and Connect Four, against PettingZoo's own games."""

import numpy as np
import pettingzoo
import pytest
from pettingzoo.utils.wrappers import BaseWrapper

from roving.rl._envs import boards
from roving.rl._envs.games import TERMINATED, TURN
from roving.rl._envs.pettingzoo_rules import resolve_any

pytestmark = pytest.mark.pure
FULL_BOARD = list(map(int, "361313645534311043046626105524515600224220"))


@pytest.mark.parametrize(("name", "count"), [("tictactoe", 60), ("connect_four", 20)])
def test_boards_go_as_pettingzoos_do_move_for_move(name, count):
    fast = resolve_any(f"pettingzoo:{name}").agents.fast(count)
    envs = [pettingzoo.make("aec", f"classic/{name}-v3") for _ in range(count)]
    rng, over, outcomes = np.random.default_rng(1), set(), set()
    fast.reset(dict.fromkeys(range(count), 0))
    for env in envs:
        env.reset()
    scripts = {0: iter(FULL_BOARD)} if name == "connect_four" else {}
    while len(over) < count:
        actions = np.zeros((count, 2, 1))
        # Some games wait, so that either agent has the turn somewhere.
        moving = [game for game in range(count) if game not in over and rng.random() < 0.8]
        for game in moving:
            side, seen = envs[game].agents.index(envs[game].agent_selection), envs[game].last()[0]
            assert fast.status[game].tolist() == [TURN * (side == 0), TURN * (side == 1)]
            row = [*seen["observation"].ravel(), *seen["action_mask"]]
            assert fast.observations[game, side].tolist() == row
            legal = np.flatnonzero(seen["action_mask"])
            actions[game, side] = move = (
                next(scripts[game]) if game in scripts else rng.choice(legal)
            )
            envs[game].step(move)
        fast.status[moving] = 0
        endings, rewards = fast.step(actions, {*range(count)} - {*moving}), fast.take_rewards()
        for game in moving:
            assert rewards[game].tolist() == list(envs[game].rewards.values())
            assert (game in endings) == all(envs[game].terminations.values())
            if game in endings:
                assert (fast.status[game] == TERMINATED).all()
                over.add(game)
                outcomes.add(rewards[game, 0])
    assert outcomes == {1, 0, -1}


def test_a_game_that_may_differ_has_no_fast_form(monkeypatch):
    def wrapped():
        return BaseWrapper(pettingzoo.make("aec", "classic/tictactoe-v3"))

    assert resolve_any(lambda: wrapped().env).agents.fast
    assert not resolve_any(wrapped).agents.fast
    assert not resolve_any("pettingzoo:tictactoe").without_masks().agents.fast
    for name, board in boards._BOARDS.items():
        monkeypatch.setitem(boards._BOARDS, name, board._replace(line=2))
    assert not resolve_any("pettingzoo:tictactoe").agents.fast
