"""Recipes: a few settings in YAML, which compile to a plain MMCV config.

`settings` declares them, `reading` parses a file, and `compiler` lists the steps that apply them.
The steps are in `data`, `augmentation`, `model`, `optimizer`, `timing` and `running`.
"""
