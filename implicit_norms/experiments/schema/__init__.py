"""What a config may say, and the one-line errors for what it may not."""
