"""Settings for speed that are applied to a built model: precision, layout and kernels."""
