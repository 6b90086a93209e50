"""Many runs at once: `sweep`, and what it returns and stores.

Control runs one way, from top to bottom:

    sweep.py      checks the call, and wires the rest together
    plan/         says which runs there are, grouped by the program that they share
    driver.py     cuts them into batches (`sizing.py`, `placement.py`), has worker threads advance
                  those, and passes on what they report
    batch.py      starts and advances runs together, in programs from `programs.py`
    observers.py  what hears the reports: `results.py`, the checkpoint in `store/`, the progress
                  bar, and the user's `on_record`

At a rung, the driver waits for all batches, and the pruner in `search.py` names those that go on.
Runs travel between all of these as an `Outcome` (`outcomes.py`). `selection.py` works on a finished
result. Read `sweep.py` first, and then `driver.py`.
"""
