"""Checks of every annotation and picture. Only `configured`, `built` and `heads` import torch."""
