"""Environment ids that Gymnasium can no longer build, and today's task for each."""

from roving._notices import notice

_IN_ROBOSCHOOL = """Ant HalfCheetah Hopper Humanoid InvertedDoublePendulum InvertedPendulum Reacher
Walker2d""".split()  # noqa: SIM905
_IN_MUJOCO = [*_IN_ROBOSCHOOL, "HumanoidStandup", "Pusher", "Swimmer"]
_OLDEST_WORKING = {
    "Acrobot": 1,
    "BipedalWalker": 3,
    "BipedalWalkerHardcore": 3,
    "CarRacing": 3,
    "FrozenLake": 1,
    "FrozenLake8x8": 1,
    "LunarLander": 3,
    "LunarLanderContinuous": 3,
    "Pendulum": 1,
}

SUCCESSORS = {
    **{f"{task}-v{old}": f"{task}-v5" for task in _IN_MUJOCO for old in range(4)},
    "Pusher-v4": "Pusher-v5",  # The one v4 that does not work with MuJoCo 3.
    **{f"Roboschool{task}-v{old}": f"{task}-v5" for task in _IN_ROBOSCHOOL for old in range(2)},
    **{f"{t}-v{old}": f"{t}-v{new}" for t, new in _OLDEST_WORKING.items() for old in range(new)},
}


def todays_id(env: str) -> str:
    if successor := SUCCESSORS.get(env):
        notice(
            f"{env} is retired, so this run uses {successor}. The tasks differ, and their scores "
            "are not comparable."
        )
    return successor or env
