"""Exact shortcuts to what the plain loop computes, and what an optimizer is known to be."""
