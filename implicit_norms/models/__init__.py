"""A user's network: its function, its state and its Jacobian.

The library takes any `apply_fn(params, x)`, from Flax, Equinox, stax or plain JAX, and depends on
none of those frameworks. A model takes three forms on its way in:

1. `network.Model` splits the parameters into trainable leaves and the rest. It calls the user's
   function afresh in each trace.
2. `jacobian.DetachedModel` is a snapshot of what that function computes, which is safe in a cache.
3. `jacobian.Jacobian` multiplies by the snapshot's derivative, for spans and Fisher matrices.

`modes` deals with what differs between training and evaluation: dropout and running statistics.
"""
