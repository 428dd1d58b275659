"""Gradients and optimizer steps, for any algorithm."""
