"""Where optimizers end up."""
