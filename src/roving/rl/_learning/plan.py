"""Former names, until their importers have switched."""

from roving.rl._training.algorithm import RunConfig

LearningPlan = RunConfig
