"""`odet bench`: time the loader, the model and inference, and say what limits a run."""
