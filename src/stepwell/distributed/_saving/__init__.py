"""Checkpoints that several ranks write together."""
