"""Which norm a solution minimises, and whether another would do better.

`diagnose` takes the weights of a linear model, however they were trained, and works in three steps.
`inputs` turns the many forms of its arguments into one `Case` of float64 arrays. `diagnosis`
measures the weights against the alternatives that `families` fits to the same rows. `findings`
holds the result, and prints it.

It is meant for data as it comes, so it runs on the CPU in float64, through `theory.on_host`, and
never under a trace.
"""
