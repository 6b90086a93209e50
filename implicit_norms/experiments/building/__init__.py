"""What a config can name. Each thing declares its keys beside the code that builds it.

A subclass of `Keys` is both the schema of a table and its builder, and a dictionary maps the name
in a config to the class. So to add a source, a preconditioner or a schedule, write one class and
list it; the checks, the errors and the grid axes follow from its fields.

  the problem    sources, sampling   [data]: the rows of one seed
                 teachers            the networks that may replace their targets
                 networks            [network]
                 problem             those, with [features], as a `Problem`
  an optimizer   optimizers          its `kind`
                 geometry            its norm, potential or preconditioner
                 schedules           its `schedule`
                 assembly            the whole table, with projections, decay and a switch
  the metrics    metrics             those that are measured during a run
                 predictions         those that `theory` computes afterwards

Building happens inside the trace of a sweep, once for all seeds and grid points. The seed's key and
the tunable keys are tracers there, and all other keys are plain Python values.
"""
