"""What every layer stands on: types, arrays, input checks, flattening and the limits of memory.

Any function of the library may be called eagerly, under a user's `jit`, `vmap` or `grad`, or inside
a sweep's program, with NumPy arrays, data frames or pytrees. These modules let it be written once
for all of those.

| Module | Gives |
|---|---|
| `types` | names for what arguments hold |
| `checks` | `require`, which raises at once if it can, and otherwise later or never |
| `arrays` | conversion, precision, and arithmetic that is safe to differentiate at zero |
| `flatten` | a pytree of parameters as the vector or matrix that the mathematics needs |
| `pytrees` | `Node`, which makes a class a pytree, and `Extended`, for result tuples |
| `memory` | a clear error in place of an allocation that cannot succeed |
| `compiler` | `jit`, through which every program is compiled |
"""
