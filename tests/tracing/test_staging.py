import gc

import pytest

from implicit_norms.tracing.staging import trace


@pytest.mark.parametrize("was_on", [True, False])
def test_a_trace_leaves_the_collector_as_it_was_even_after_an_error(was_on):
    seen = []

    def failing():
        trace(lambda: 1.0)
        seen.append(gc.isenabled())
        raise KeyError

    before = gc.isenabled()
    (gc.enable if was_on else gc.disable)()
    try:
        with pytest.raises(KeyError):
            trace(failing)
        assert seen == [False] and gc.isenabled() == was_on
    finally:
        (gc.enable if before else gc.disable)()
