"""Collecting experience on workers: rollouts for learners, and whole episodes for evaluation.

rollout.py            the grid of steps that actors send to a learner
actor.py              a worker's side of collecting rollouts
behaviour.py          Roving's own policy as it acts in training
batch_envs.py         choosing an actor's `BatchEnv`
jax_actor.py          acting in a JAX simulator, as one compiled function
games_actor.py        the actor for games of several agents
players.py            such games in play, and what chooses their agents' actions
whole_games.py        whole episodes of them
collectors.py         the driver's side, synchronous or asynchronous
action_log.py         the driver's log of actions, from which a lost actor is rebuilt
own_learner.py        `rl.Collector`, which is all of this for the user's own learner
own_policy.py         the user's own policy, as it reaches workers and acts there
replay.py             the replay buffer
evaluator.py          whole episodes through Gymnasium, one at a time
mujoco_evaluator.py   the same episodes on the MuJoCo fast path, many at a time
evaluator_pool.py     an evaluator in each worker
evaluation.py         the returns that are reported
survey.py             trying an environment before it is trained on
objective.py          a worker's side of `rl.maximize`
workers.py            the pool that all of this runs on
"""
