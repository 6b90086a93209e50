"""Statements about a result, and their verdicts."""
