"""Data from outside the library: a user's own tables, and public data sets by name.

`tables/` reads a file of any usual format into a matrix, for `read_table`, `compare` and configs.
`datasets` loads the named data sets of configs. Both give NumPy arrays, and leave splitting and
scaling to the caller, who alone knows which rows are for training.

Every program imports `tables/__init__.py` and `tables/cells.py`, so those two must not load pandas.
"""
