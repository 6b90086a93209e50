"""Many runs: grids, chunks and results."""
