"""The training loop around every algorithm, which knows them only through `Algorithm`.

algorithm.py        the interface, and the configuration of a run
functions.py        settings that are functions: schedules and an extra loss
controls.py         what a callback can change
resuming.py         what a run keeps when it resumes, or takes from another
loop.py             iterating and saving, which `rl.maximize` shares
training.py         the budget, evaluation, the best policy, metrics and checkpoints
sinks.py            copies of the metrics for TensorBoard and Weights & Biases
"""
