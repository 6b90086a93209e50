"""The optimizers that a config can name. To add one, subclass `Rated` and list it in `KINDS`."""
