"""The data sources that a config can name. To add one, subclass `DataSource` and list it here."""

from implicit_norms.experiments.building import real_data, synthetic
from implicit_norms.experiments.building.sampling import DataSource
from implicit_norms.experiments.building.teachers import TEACHERS
from implicit_norms.experiments.schema.errors import fail, require_among
from implicit_norms.experiments.schema.keys import combined, read_selector
from implicit_norms.experiments.schema.values import Toml

SOURCES: dict[str, type[DataSource]] = {
    "wine": real_data.NamedData,
    "digits": real_data.NamedImages,
    "breast_cancer": real_data.NamedData,
    "mushroom": real_data.PublishedData,
    "mnist": real_data.PublishedImages,
    "cifar10": real_data.PublishedImages,
    "table": real_data.TableFile,
    "points": real_data.Points,
    "gaussian": synthetic.Gaussian,
    "ill_conditioned": synthetic.IllConditioned,
    "aligned": synthetic.Aligned,
    "rkhs": synthetic.Rkhs,
    "separable_mixture": synthetic.SeparableMixture,
    "relative_margin": synthetic.RelativeMargin,
}


def data_axes() -> list[str]:
    """Returns the keys of [data] that some source or teacher can tune."""
    return [name for keys in (*SOURCES.values(), *TEACHERS.values()) for name in keys.tunable()]


def read_data(given: Toml, grid: Toml, softmax: bool) -> DataSource:
    """Returns the checked [data] table."""
    keys = SOURCES[read_selector(given, "data", "source", SOURCES, DataSource.model_fields)]
    if "teacher" in given:
        keys = combined(keys, TEACHERS[require_among(given["teacher"], TEACHERS, "data.teacher")])
        if softmax:
            fail("data.teacher", 'has one output, and softmax needs several; use "logistic"')
        if "label_noise" in given:
            fail("data.label_noise", 'has no effect under a teacher; the nearest is "noise"')
        grid = {axis: values for axis, values in grid.items() if axis != "label_noise"}
    return keys.read(given, "data", grid).resolve(softmax)
