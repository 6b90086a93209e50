"""Pytree flattening, input checks and tracing tools that every other layer uses."""
