"""Results that are saved, loaded, joined, selected and saved again equal those kept in memory."""

import numpy as np
import optax
import pytest
import xarray as xr
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import implicit_norms as inorm
from tests.oracles import descend, gaussian

NAMES = ["gd", "adam", "adagrad", "größer / 2"]
RATES = [1, 2, 0.1, 0.5, 1e-9]
MIXED = [None, 0.9, "0.9", "None", (0.9, 0.99), (1, ("a", None))]


def some(values):
    return st.lists(st.sampled_from(values), min_size=1, max_size=3, unique=True)


PARTS = st.tuples(
    some(NAMES),
    some(RATES),
    some(MIXED).map(lambda values: [*values, 3]),
    st.sampled_from([4, 10, 2**31]),
)


def made(names, rates, mixed, steps, seed):
    """Laid out as `sweep` does it, with a few runs that diverged."""
    rng, dims = np.random.default_rng(seed), ("optimizer", "seed", "rate", "other")
    shape = (len(names), 1, len(rates), len(mixed))
    variables = {
        "val/loss": ((*dims, "step"), rng.random((*shape, 3), [np.float32, float][seed])),
        "diverged": (dims, rng.random(shape) < 0.3),
        "ran": (dims, np.ones(shape, bool)),
        "route": ("optimizer", [["general", "spectral+general"][seed]] * len(names)),
    }
    coords = {"optimizer": names, "seed": [seed], "step": [0, steps // 2, steps]}
    coords |= {
        "rate": rates,
        "other": ("other", np.fromiter(mixed, object), {"owner": "optimizer"}),
    }
    return xr.Dataset(variables, coords, {"format_version": 1})


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("trips") / "results.nc"

    def stored(result, load=inorm.load_results):
        inorm.save_results(result, path)
        return load(path)

    return stored


def join(parts):
    return xr.concat(parts, "seed", join="outer", data_vars="all")


@settings(max_examples=5, phases=[Phase.explicit, Phase.generate])  # shrinking takes minutes
@given(PARTS, PARTS)
@example((["gd"], [1, 2], [None, 0.9], 4), (["adam", "adagrad"], [0.1, 0.5], [3], 10))
@pytest.mark.filterwarnings("ignore:.*(sort order|mismatched lengths)")
def test_a_result_that_went_through_files_equals_one_that_did_not(stored, first, second):
    parts = [made(*first, seed=0), made(*second, seed=1)]
    joined, found = join(parts), stored(join([stored(part) for part in parts]))
    xr.testing.assert_identical(found, joined)
    for seed, part in enumerate(parts):
        cells = found.sel({axis: part[axis].values for axis in part.indexes})
        np.testing.assert_array_equal(cells["val/loss"], part["val/loss"])
        assert found.ran.sel(seed=seed).fillna(False).sum() == part.ran.size
    best = inorm.select_best(joined, "val/loss")
    xr.testing.assert_identical(stored(inorm.select_best(found, "val/loss")), best)


def test_a_file_that_xarray_opened_does_not_impose_its_types(stored):
    parts = [made(["adam"], [1, 2], [3], 4, 0), made(["adagrad"], [0.1, 0.5], [3], 4, 1)]
    parts = [part.rename({"val/loss": "loss"}) for part in parts]
    opened = stored(parts[0], xr.load_dataset)
    xr.testing.assert_equal(stored(join([opened, parts[1]])), join(parts))


def test_numbers_beside_none_stay_numbers(stored):
    X, y = gaussian(0, 3, 4), gaussian(1, 3)
    result = inorm.sweep(
        inorm.LinearProblem(X, y),
        {"sgd": lambda momentum: optax.sgd(0.01, momentum)},
        {"momentum": [None, 0.5, 0.9]},
        steps=10,
        keep_params=True,
    )
    for found in (result, stored(result)):
        plain = found.params.sel(momentum=None)[0, 0]
        np.testing.assert_allclose(plain, descend(X, y, 0.01, 10)[-1], 1e-4)
        best = inorm.select_best(found)
        assert stored(best).momentum.item() == best.momentum.item() == 0.9 and best.at_edge.item()
        np.testing.assert_array_equal(best.params, found.params.sel(momentum=0.9))
        ax = inorm.plots.sensitivity(found, "train_loss", axis="momentum", ax=Figure().subplots())
        inorm.plots.predicted(found, "train_loss", axis="momentum", ax=ax)
        assert [label.get_text() for label in ax.get_xticklabels()] == ["None", "0.5", "0.9"]
        np.testing.assert_array_equal(ax.lines[0].get_xydata(), ax.lines[1].get_xydata())
