"""Collecting experience on workers: rollouts for learners, and whole episodes for evaluation.

rollout.py            the grid of steps that actors send to a learner
collectors.py         the driver's side of collecting rollouts, synchronous or asynchronous
actor_host.py         a worker's side, which keeps its actors and chooses their `BatchEnv`
actor.py              the actor for environments of one agent
behaviour.py          Roving's own policy as it acts in training
games_actor.py        the actor for games of several agents
players.py            such games in play, and what chooses their agents' actions
jax_actor.py          acting in a JAX simulator, as one compiled function
own_learner.py        `rl.Collector`, which is all of this for the user's own learner
own_policy.py         the user's own policy, as it reaches workers and acts there
replay.py             the replay buffer
evaluator.py          whole episodes through Gymnasium, one at a time
mujoco_evaluator.py   the same episodes on the MuJoCo fast path, many at a time
games_evaluator.py    whole episodes of several agents
evaluator_pool.py     an evaluator in each worker
evaluation.py         the returns that are reported
survey.py             trying an environment before it is trained on
objective.py          a worker's side of `rl.maximize`
workers.py            the pool that all of this runs on
"""
