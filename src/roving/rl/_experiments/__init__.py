"""What `roving train` was asked to do. It needs no extra, since the training may be elsewhere."""

from roving.rl._experiments.experiment import Experiment, from_file, from_words

__all__ = ["Experiment", "from_file", "from_words"]
