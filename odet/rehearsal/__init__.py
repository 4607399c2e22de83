"""Rehearse a real run: the same code, on a few pictures, and a verdict."""
