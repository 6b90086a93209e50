"""What is trained: data, a model, a loss and a starting point, in one pytree.

`train` and `sweep` know a problem only by the interface in `base`, and advance it only by
`stepping.take_step`. `linear` and `model` are the two kinds. A `LinearProblem` shows its matrix X,
which is what exact solutions and a sweep's shortcuts need. A `ModelProblem` hides any network
behind its function, and `linearize` turns it into the first kind.

Constructors do all the checking and converting, so a step does none. They also run under a trace,
since a sweep may make one problem for each seed inside its program. `synthetic` and `teachers` are
written for that.
"""
