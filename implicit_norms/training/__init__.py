"""One run: `train`, and the parts of it that a sweep shares.

A route's plan becomes a `Trajectory` (`trajectory.py`): a start, and traced functions that take a
step, read the metrics and finish. It holds none of the user's functions, so its hash can find a
compiled program. `loop.py` takes the steps, on the batches that `schedule.py` draws. `single.py`
does so for one run, and `sweeps/` for many at once. `metrics.py` lists what can be recorded.
"""
