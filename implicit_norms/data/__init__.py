"""Tables and named data sets."""
