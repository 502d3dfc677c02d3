"""The training loop around every algorithm, which knows them only through `Algorithm`.

algorithm.py        the interface, and the configuration of a run
loop.py             iterating and saving, which `rl.maximize` shares
training.py         the budget, evaluation, the best policy, metrics and checkpoints
sinks.py            copies of the metrics for TensorBoard and Weights & Biases
"""
