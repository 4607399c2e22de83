"""Checks of a config and its data, and the diagnosis of crashes. Each gives findings."""
