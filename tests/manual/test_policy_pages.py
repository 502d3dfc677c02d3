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
    reader.python(then="assert collector.version == 20 and agent.weights.any()")


def test_pytorch(reader):
    reader.instead |= {"50_000": "2048"}
    reader.python(then="assert (mine[0].weight == module.get_parameter('network.0.weight')).all()")


def test_vector_env(reader):
    reader.instead |= {"100_000": "1", '"MlpPolicy", (.*)\\)\\.': r'"MlpPolicy", \1, n_steps=32).'}
    reader.python(then="assert observations.shape == (16, 4)")
    reader.python(
        given="""
        import gymnasium
        from roving import rl
        env_fns = [lambda: gymnasium.make("CartPole-v1")] * 4
        """
    )
    reader.follow()


def test_from_sb3(reader):
    reader.instead |= {"4 \\* 256": "4 * 16", "--name": "--set batch_steps=64 --name"}
    reader.python(then="assert policy.act(observation).shape == (1,)")
    save = "import stable_baselines3 as s; s.PPO('MlpPolicy', 'Pendulum-v1').save('pendulum')"
    reader.shell(f'python -c "{save}"')
    reader.follow()
    assert files(reader, "runs/continued/best.safetensors")


def test_from_rllib(reader):
    reader.instead |= {"hidden=": "batch_steps=64, hidden="}
    reader.python(then="assert policy.architecture.hidden == (256, 256)")


def test_environments(reader):
    reader.instead |= {'"ppo", (.+?),': r'"ppo", \1, batch_steps=256, epochs=1,'}
    windy = """
        import gymnasium
        class Windy(gymnasium.ActionWrapper):
            def __init__(self, env, force):
                super().__init__(env)
                self.action = lambda action: action + force
    """
    reader.write("mine.py", windy)
    reader.follow("import gymnasium")
    reader.python(then='assert info["action_mask"][policy.act(observation, info["action_mask"])]')
    reader.follow()
    assert files(reader, "runs/batched/best.safetensors")


def test_several_agents(reader):
    reader.instead |= {r"mpe/\S+": r"\g<0> --set envs=2 --set batch_steps=32 --set hidden=8"}
    assert "hunter" in reader.follow()
