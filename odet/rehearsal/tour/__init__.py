"""Take a real runner through its whole schedule, with real work only where it can show something.

A dry step calls every hook with the real run's clock, but not the model.
"""
