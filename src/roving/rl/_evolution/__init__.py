"""Learning from returns alone: `es`, `ars` and `pgpe`.

search.py                   their mathematics, as pure functions
evolution.py                an iteration on an environment, for `rl.train`
ascent.py  objective.py     an iteration on any function, for `rl.maximize`
"""
