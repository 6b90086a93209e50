import pytest

from implicit_norms.sweeps.batch import Batch


@pytest.fixture
def computed(monkeypatch):
    """The number of runs in each batch that was started."""
    counts, original = [], Batch.start

    def counted(batch, portion, rows, lanes, begun):
        counts.append(len(rows) * len(lanes))
        return original(batch, portion, rows, lanes, begun)

    monkeypatch.setattr(Batch, "start", counted)
    return counts


@pytest.fixture
def stepped(monkeypatch):
    """The steps that each call took, summed over its runs."""
    counts, original = [], Batch.advance

    def counted(batch, before, until):
        after = original(batch, before, until)
        counts.append((after.step - max(before.step, 0)) * len(after.rows) * len(after.lanes))
        return after

    monkeypatch.setattr(Batch, "advance", counted)
    return counts
