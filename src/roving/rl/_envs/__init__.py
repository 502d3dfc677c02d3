"""From what a user names to an environment, and to its spaces as a policy has them."""
