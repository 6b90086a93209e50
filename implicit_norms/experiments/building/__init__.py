"""What a config can name. Each thing declares its keys beside the code that builds it."""
