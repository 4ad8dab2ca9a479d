"""Checkpoints of the training state, by Orbax."""
