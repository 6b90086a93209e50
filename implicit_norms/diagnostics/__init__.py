"""Which norm a solution minimises, and whether another would do better."""
