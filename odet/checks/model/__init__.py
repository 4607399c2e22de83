"""Checks of a built model: its losses and gradients, its initial weights, and its scoring."""
