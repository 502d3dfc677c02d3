"""The keywords of `rl.train` and `rl.maximize`, for editors and type checkers.

Made by tools/generate.py from the source. Change that, and run it again.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict


class TrainSettings(TypedDict, total=False):
    """Every algorithm's keys."""

    preset: bool
    """Start from the settings that are known to learn this environment, if there are any."""
    hidden: Sequence[int]
    """The sizes of the hidden layers."""
    activation: Literal["elu", "lrelu", "relu", "tanh"]
    """The activation function of the hidden layers."""
    init_from: os.PathLike[str] | str | None
    """Start from the policy in this run or checkpoint, whichever algorithm trained it."""
    resume_from: os.PathLike[str] | str | None
    """Continue this run or checkpoint, with all that it learnt, and its settings as defaults."""
    normalize: bool
    """Normalise observations by their running mean and standard deviation."""
    observation_clip: float | None
    """With normalize, the bound on normalised observations."""
    observation_min_std: float
    """With normalize, the least standard deviation to divide an observation by."""
    env_args: Mapping[str, Any]
    """Keyword arguments for gymnasium.make, or for your function."""
    wrappers: (
        Sequence[str | type | Mapping[Any, Any]] | Sequence[str | Mapping[str, Mapping[str, Any]]]
    )
    """Wrappers to put on the environment, in order: Gymnasium's by name, or module:Class."""
    episode_steps: int | float | None
    """A limit on the length of episodes, on top of the environment's own."""
    action_masks: bool
    """Take only the actions that the environment's action mask allows, if it has one."""
    eval_every: int | float | None
    """The iterations between evaluations."""
    eval_episodes: int | float
    """The episodes in an evaluation."""
    directions: int | float
    """The directions that an iteration draws."""
    noise_std: Callable[[int], float] | str | float
    step_size: Callable[[int], float] | str | float
    """The optimizer's learning rate."""
    optimizer: Literal["adam", "clipup", "sgd"]
    """The optimizer that follows the estimated gradient."""
    momentum: float
    """The optimizer's momentum, which in Adam is beta 1."""
    weight_decay: Callable[[int], float] | str | float
    """This times the parameters is taken off the gradient."""
    adam_beta2: float
    """The decay of Adam's second moment."""
    adam_epsilon: float
    """What Adam adds to its denominator."""
    max_speed: float | None
    """The length of ClipUp's longest update."""
    min_steps: int | float | None
    """An iteration draws more directions until it has taken this many steps."""
    max_directions: int | float | None
    """The most directions that min_steps may lead to."""
    bias: bool
    """Whether the layers have biases."""
    action_bins: Sequence[float]
    """Choose each Box action among these values, where -1 and 1 are its bounds."""
    action_noise_std: float
    """Gaussian noise on Box actions in training, in their own units."""
    normalize_episodes: int | float
    """With normalize, how many episodes of each iteration feed the statistics of observations."""
    survival_bonus: float
    """This is taken off each step's reward when directions are compared, but not in reported
    returns."""
    cutoff_steps: int | float | None
    """A first limit on the length of training episodes, which then grows."""
    cutoff_share: float
    """The limit grows when this share of an iteration's episodes reach it."""
    cutoff_growth: float
    """The limit grows by this factor."""
    rebuild_env: bool
    """Build the environment anew for each episode."""
    eval_alongside: bool
    """Evaluate the policy that an iteration starts with, among its other episodes."""
    best_directions: int | float
    """How many of the directions the step uses."""
    checkpoint_seconds: float
    """The time between checkpoints."""
    keep_checkpoints: int | float
    """How many checkpoints to keep."""
    resume_anyway: bool
    """Resume even though the environment or the network has changed."""
    snapshot_every: int | float | None
    """Keep the policy of every such iteration in snapshots/."""
    report_episodes: int | float | None
    """The episodes that the final return is measured on."""
    log_to: Sequence[Literal["tensorboard", "wandb"]]
    """Send the metrics to tensorboard or wandb too."""
    tuned: bool
    """Step CartPole, MuJoCo's locomotion tasks and four of PettingZoo's games in batches: the same
    numbers, but faster."""
    info_keys: Sequence[str]
    """Report the mean of these keys of an episode's last info, beside is_success."""
    starter_table: bool
    """Add the table of OpenAI's ES starter to the metrics and to logs/table.log."""
    shaping: Literal["centered_rank", "centered_sign_rank", "sign"]
    """What is compared: the ranks of returns, sums of the rewards' signs, or those sums' ranks."""
    noise_std_step: Callable[[int], float] | str | float
    """The learning rate of the noise."""
    noise_std_max_change: float
    """The most that the noise changes in an iteration, as a share of itself."""
    gamma: float
    """The discount on each later step's reward."""
    learning_rate: Callable[[int], float] | str | float
    """Adam's learning rate."""
    anneal_steps: int | float | None
    """The learning rate falls linearly to a tenth at this many steps, and stays there."""
    max_gradient_norm: float
    """A longer gradient is shortened to this."""
    reward_clip: float | None
    """The bound on rewards that are learnt from."""
    cnn: Sequence[str]
    """The convolutions for each image, each as CHANNELSxKERNELxSTRIDE."""
    network: Callable[..., Any] | str | None
    """Your own first layers in place of cnn, as module:name."""
    batch_steps: int | float
    """The steps that the learner takes at once, which must be a whole number of rollouts."""
    gae_lambda: Callable[[int], float] | str | float
    """The decay of the traces in GAE or V-trace."""
    value_weight: Callable[[int], float] | str | float
    """The weight in the loss of half the values' squared error."""
    entropy_weight: Callable[[int], float] | str | float
    """The weight in the loss of the bonus for the policy's entropy."""
    normalize_rewards: bool
    """Divide rewards by the deviation of discounted returns, and clip them to ±10."""
    normalize_advantages: bool
    """Standardise the advantages over each batch."""
    action_std: float | None
    """Where the deviation of Box actions starts, in their own units."""
    lstm: int | float | None
    """The size of an LSTM after the hidden layers."""
    share_layers: bool
    """Whether the value is read from the policy's layers."""
    extra_loss: Callable[..., Any] | str | None
    """A JAX function to add to the loss, or its module:name."""
    policies: Mapping[str, Any] | Mapping[str, str]
    """Who plays each agent, by the agent's name or a pattern."""
    state_critic: bool
    """With several agents, let each policy's critic see the environment's state() too."""
    self_play: bool | None
    """Play against past selves too, and rate the policy by matches."""
    opponents: int | float
    """In self-play, the most past policies to keep."""
    past_share: float
    """In self-play, the share of games against a past policy."""
    opening_moves: int | float
    """In self-play, a training game opens with up to this many random moves."""
    envs: int | float
    """The environments in all, which are shared out among the workers."""
    iteration_steps: int | float | None
    epochs: int | float
    """The passes over each batch."""
    minibatch_size: int | float
    clip: Callable[[int], float] | str | float
    """How far from 1 the ratio of the new policy to the old may go."""
    target_kl: Callable[[int], float] | str | float | None
    """A batch's epochs end early once the KL divergence passes 1.5 times this."""
    equal_updates: bool
    """Give a policy with fewer agents more epochs, for as many gradient steps as the others."""
    stall_seconds: float
    """A worker that takes longer than this over a rollout is replaced."""
    envs_per_worker: int | float
    """The environments that each worker steps together."""
    rollout_steps: int | float
    """The steps that each environment takes in a rollout."""
    queue_size: int | float
    """Actors are held back if more rollouts than this stay waiting for the learner."""
    max_importance: float
    """V-trace's bound on importance weights."""
    replay_size: int | float
    """The steps that the replay buffer holds in the driver's memory, rounded up to rollouts."""
    warmup_steps: int | float
    """The steps in the replay buffer before learning begins."""
    n_step: int | float
    """The rewards in each target before it bootstraps."""
    replay_ratio: float
    """The samples drawn for each step that comes in, rounded to whole minibatches a rollout."""
    target_every: int | float
    """The gradient steps between copies to the target network."""
    priority_exponent: float
    """How strongly steps with large errors are preferred."""
    importance_exponent: Callable[[int], float] | str | float
    """How much of the bias from priority_exponent is corrected."""
    epsilon: float
    """The first actor's chance of a random action."""
    epsilon_exponent: float
    """Actor i of N has the chance epsilon ** (1 + epsilon_exponent * i / (N - 1))."""
    save_replay: bool
    """Save the replay buffer with checkpoints."""
    initial_epsilon: float
    """The chance of a random action at the start."""
    final_epsilon: float
    """The chance of a random action after epsilon_steps."""
    epsilon_steps: int | float
    """The steps over which the chance moves linearly from initial_epsilon to final_epsilon."""
    updates_per_step: float
    """The updates of the critics and the policy for each step that comes in."""
    target_rate: Callable[[int], float] | str | float
    """How far the target critics move towards the critics in each update."""
    temperature: Callable[[int], float] | str | float | None
    """The weight of entropy beside rewards."""
    initial_temperature: float
    """Where a learnt temperature starts."""
    target_entropy: Callable[[int], float] | str | float | None
    """The entropy that a learnt temperature keeps, with the actions' bounds taken as -1 and 1."""


class MaximizeSettings(TypedDict, total=False):
    """The keys that apply without an environment."""

    directions: int | float
    """The directions that an iteration draws."""
    noise_std: Callable[[int], float] | str | float
    step_size: Callable[[int], float] | str | float
    """The optimizer's learning rate."""
    optimizer: Literal["adam", "clipup", "sgd"]
    """The optimizer that follows the estimated gradient."""
    momentum: float
    """The optimizer's momentum, which in Adam is beta 1."""
    weight_decay: Callable[[int], float] | str | float
    """This times the parameters is taken off the gradient."""
    adam_beta2: float
    """The decay of Adam's second moment."""
    adam_epsilon: float
    """What Adam adds to its denominator."""
    max_speed: float | None
    """The length of ClipUp's longest update."""
    best_directions: int | float
    """How many of the directions the step uses."""
    noise_std_step: Callable[[int], float] | str | float
    """The learning rate of the noise."""
    noise_std_max_change: float
    """The most that the noise changes in an iteration, as a share of itself."""
    checkpoint_seconds: float
    """The time between checkpoints."""
    keep_checkpoints: int | float
    """How many checkpoints to keep."""
    resume_anyway: bool
    """Resume even though the environment or the network has changed."""
