import jax
import numpy as np
import pytest

from implicit_norms.losses.targets import as_signs


@pytest.mark.parametrize("low, high", [(-1, 0), (0, 1), (-1, 1), (1, 2), (-2, -1)])
def test_a_split_with_one_class_is_mapped_like_the_rest(low, high):
    def signs(*splits):
        return [as_signs(split, among=splits) for split in splits]

    splits = np.array([low, high], float), np.array([high], float), np.array([low], float)
    for function in (signs, jax.jit(signs)):
        assert [part.tolist() for part in function(*splits)] == [[-1, 1], [1], [-1]]


def test_splits_may_follow_either_convention_but_not_a_third():
    assert as_signs([0, 1], among=[np.array([-1, 1])]).tolist() == [-1, 1]
    with pytest.raises(ValueError, match="there are 3"):
        as_signs([0, 1], among=[np.array([-1, 0])])
