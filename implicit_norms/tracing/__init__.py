"""All that reads or rewrites a jaxpr, and the cache of compiled programs."""
