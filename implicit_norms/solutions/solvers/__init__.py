"""The iterative solvers."""
