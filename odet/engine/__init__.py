"""What a run needs in either generation of MMDetection: its runner, hooks, loader and inference.

Nothing here imports a framework. Each backend derives its runner, loader, model wrapper and
evaluation from the classes here, and from the framework's own.
"""
