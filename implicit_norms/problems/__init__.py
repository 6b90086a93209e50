"""Losses, problems and data."""
