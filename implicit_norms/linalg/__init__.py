"""Eigendecompositions, the rank of a matrix, the secular equation and Krylov methods."""
