"""A user's network: its function, its state and its Jacobian."""
