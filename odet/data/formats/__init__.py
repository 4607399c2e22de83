"""A module for each annotation format."""
