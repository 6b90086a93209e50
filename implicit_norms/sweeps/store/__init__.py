"""All that a sweep writes to disk. Every file appears whole or not at all, and holds no pickle.

`files` saves and loads results and archives. A checkpoint is a `folder` with the sweep's settings,
and one archive for each batch of runs. `checkpoint` decides which of those archives hold the runs
that a call asks for. `old_formats` reads what earlier releases wrote, and a reader may skip it.
"""
