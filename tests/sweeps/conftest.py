import pytest

from implicit_norms.sweeps import kernels, tasks


@pytest.fixture
def computed(monkeypatch):
    """The number of runs in each task that was carried out."""
    counts, original = [], tasks.Task.__call__

    def counted(task, stop):
        counts.append(len(task.rows) * len(task.lanes))
        return original(task, stop)

    monkeypatch.setattr(tasks.Task, "__call__", counted)
    return counts


@pytest.fixture
def stepped(monkeypatch):
    """The number of steps in each call that was taken."""
    counts, original = [], kernels.BlockKernel.advance
    counted = lambda *args: counts.append(args[-1].counts.sum()) or original(*args)
    monkeypatch.setattr(kernels.BlockKernel, "advance", counted)
    return counts
