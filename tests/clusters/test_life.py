"""Whole programs and trainings on every remote backend, beyond what the contract asks."""

import engines
import pytest
from engines import REMOTE

OWN_ENVIRONMENT = """
    import gymnasium
    class Named(gymnasium.ObservationWrapper):
        def __init__(self, env, key):
            super().__init__(env)
            self.key = key
            self.observation_space = gymnasium.spaces.Dict({key: env.observation_space})
        def observation(self, observation):
            return {self.key: observation}
    def make(g):
        return gymnasium.make("Pendulum-v1", g=g)
    gymnasium.register("Swing-v0", "swing:make")
"""
EXPERIMENT = """
    algorithm: es
    env: swing:Swing-v0
    env_args: {g: 9}
    wrappers: [{"swing:Named": {key: pole}}]
    seed: 3
    steps: 3e4
    directions: 8
"""


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long_on("kubernetes", "ssh", "ray")
def test_swap_reaches_jobs(backend, user):
    user.write("helper.py", "import multiprocessing\ndef name(): return multiprocessing.__name__")
    user.write(
        "main.py", "import helper, multiprocessing as m\nprint(m.Pool(1).apply(helper.name))"
    )
    assert user("run", "--on", backend, "--swap", "python", "main.py").stdout == "roving\n"


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long_on("docker", "kubernetes", "ray", "ssh")
def test_es_on_the_users_own_environment_ends_with_the_parameters_of_a_local_run(backend, user):
    user.write("swing.py", OWN_ENVIRONMENT)
    user.write("swing.yaml", EXPERIMENT)
    train = "train", "swing.yaml", "--set", "env_args.g=8"
    user(*train, "--on", backend, "--workers", "3", "--name", "there")
    user(*train, "--workers", "1", "--name", "here")
    there, here = (engines.last_parameters(user.folder / "runs" / n) for n in ("there", "here"))
    assert there == here


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long
def test_remote_actors_and_vector_environments_give_what_local_ones_do(backend, user):
    user.write(
        "main.py",
        """
        import gymnasium, numpy, roving, sys
        from roving import rl
        def outcome(envs, name):
            seen = [envs.reset(seed=0)[0], *(envs.step([1] * 4)[0] for _ in range(30))]
            envs.close()
            small = {"batch_steps": 64, "steps": 200, "eval_episodes": 1, "workers": 2}
            policy = rl.train("ppo", "CartPole-v1", name=name, **small).policy
            return numpy.array(seen).tolist(), policy.parameters.tolist()
        if __name__ == "__main__":
            makers = [lambda: gymnasium.make("CartPole-v1")] * 4
            here = outcome(gymnasium.vector.SyncVectorEnv(makers), "here")
            roving.init(sys.argv[1])
            print(outcome(rl.VectorEnv(makers, workers=2), "there") == here)
        """,
    )
    assert user(backend, python=["main.py"]).stdout == "True\n"
