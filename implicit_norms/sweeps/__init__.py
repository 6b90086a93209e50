"""Many runs: grids, batches and results."""
