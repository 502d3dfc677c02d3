"""The pages about policies, environments and games, really run."""

import pytest
from reading import files

pytestmark = pytest.mark.timeout(600)


def test_self_play(reader):
    small = "envs=4", "batch_steps=16", "eval_episodes=2", "hidden=8", "cnn=none"
    reader.instead |= {r"--name \w+": r"\g<0>" + "".join(f" --set {each}" for each in small)}
    reader.instead |= {"--video": "--video-width 64 --video"}
    said = reader.follow()
    assert ("against random: " in said, "Your move (0 1 2 3 4 5 6):" in said) == (True, True)
    assert files(reader, "*.gif") == ["match.gif"]


def test_own_learner(reader):
    check = "assert collector.version == 20 and agent.weights.any()"
    reader.python(then=f'if __name__ == "__main__": {check}')
    reader.follow()


def test_pytorch(reader):
    reader.instead |= {"50_000": "2048"}
    reader.python(then="assert (mine[0].weight == module.get_parameter('network.0.weight')).all()")


def test_vector_env(reader):
    reader.instead |= {"100_000": "1", '"MlpPolicy", (.*)\\)\\.': r'"MlpPolicy", \1, n_steps=32).'}
    reader.python(then='if __name__ == "__main__": assert observations.shape == (16, 4)')
    reader.python(
        given="""
        import gymnasium
        from roving import rl
        env_fns = [lambda: gymnasium.make("CartPole-v1")] * 4
        """
    )
    reader.follow()
