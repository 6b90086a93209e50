"""Tools for jaxprs, the programs to which JAX traces a function.

The library traces a user's functions on every call, and knows them only by what they trace to
(`staging`, `digests`, `functions`). So a changed global is never missed, and an unchanged program
is never compiled again (`programs`). An analysis or a rewrite (`unbatching`, `tuning`) is always
optional: what it does not understand, it leaves alone.
"""
