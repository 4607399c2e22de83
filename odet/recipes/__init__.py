"""Recipes: a few settings in YAML, which compile to a plain config of their model's generation.

`settings` declares them, `reading` parses a file, and `compiler` lists the steps that apply them.
The steps are in `data`, `augmentation`, `model`, `optimizer`, `schedule`, `timing`, `evaluation`
and `running`. The generations write a schedule in unlike forms: `lr_config` and `param_scheduler`.
"""
