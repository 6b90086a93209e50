"""Preconditioners, data spans and norm balls."""
