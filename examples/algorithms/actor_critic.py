"""A one-step actor-critic, as a subclass of `rl.GradientAlgorithm`.

From this folder: roving train actor_critic:ActorCritic CartPole-v1 --until 200
"""

import jax

from roving import rl


class ActorCriticSettings(rl.GradientSettings, frozen=True, kw_only=True):
    envs: int = 16
    """The environments in all."""
    learning_rate: float = 3e-3


class ActorCritic(rl.GradientAlgorithm):
    Settings = ActorCriticSettings

    @classmethod
    def rollout_spec(cls, settings):
        return rl.RolloutSpec(16, settings.envs, settings.gamma, settings.reward_clip)

    def learn(self, state, rollout):
        inputs = self.update_inputs(state)
        train_state, metrics = self.jitted_update(state.train_state, inputs, rollout.steps)
        return state._replace(train_state=train_state), metrics

    def update(self, train_state, inputs, steps):
        model, (rows, envs, size) = self.jax_model, steps.observations.shape

        def loss(weights):
            outputs, values = model.heads(weights, inputs, steps.observations.reshape(-1, size))
            outputs, values = outputs.reshape(rows, envs, -1), values.reshape(rows, envs)
            later = self.settings.gamma * ~steps.terminated * jax.lax.stop_gradient(values[1:])
            errors = (steps.rewards / 10 + later - values[:-1]) * steps.valid
            log_probs = model.log_probs(weights, outputs[:-1], steps.actions)
            value_loss = (errors**2).mean()
            policy_loss = -(log_probs * jax.lax.stop_gradient(errors)).mean()
            return policy_loss + value_loss, {"value_loss": value_loss}

        return model.gradient_step(train_state, inputs, loss)
