"""One run: the loop, the routes and the metrics."""
