"""Use a trained model: call it from Python, predict on images and videos, and export it.

`trained` finds the model, and `model` runs it. `detector` and `commands` are the entry points.
"""
