"""`compare` and `predict`: which norm suits a table, and the model that is kept."""
