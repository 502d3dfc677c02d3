"""Play CartPole for a policy server, which learns from it.

roving serve ppo CartPole-v1 --until 475
ROVING_TOKEN=... python examples/policy_client.py http://127.0.0.1:9900
"""

import sys

import gymnasium

from roving import RovingError, rl


def play(client: rl.PolicyClient, env: gymnasium.Env) -> float:
    episode = client.start_episode()
    observation, _ = env.reset()
    total, terminated, truncated = 0.0, False, False
    while not (terminated or truncated):
        action = client.get_action(episode, observation)
        observation, reward, terminated, truncated, _ = env.step(action)
        client.log_returns(episode, reward)
        total += reward
    client.end_episode(episode, observation, truncated=not terminated)
    return total


if __name__ == "__main__":
    with rl.PolicyClient(sys.argv[1]) as client, gymnasium.make("CartPole-v1") as env:
        while True:
            try:
                print("Return:", play(client, env))
            except rl.EpisodeLost:
                print("The server has restarted. Starting a new episode.")
            except RovingError as error:
                sys.exit(str(error))
