"""The `Loss` interface, the built-in losses, and the targets that each one takes.

A loss is more than a function here. On separable data the logistic loss underflows long before the
weights' direction settles, and that direction is what the library studies. So a `Loss` can also
give its logarithm, from which normalised methods take their step. It can say that it is quadratic,
which opens a sweep's closed forms, and give its curvature, for a Fisher matrix.

`base` has the interface, and wraps a user's function in it. `named` has the built-in losses.
`targets` turns a user's labels into signs or one-hot rows, as `Loss.targets` asks.
"""
