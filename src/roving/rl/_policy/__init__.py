"""Policies: their networks, their spaces, and their form in checkpoints."""
