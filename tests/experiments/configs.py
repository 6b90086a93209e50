"""A small valid config, and edits of it."""

SMALL = """\
title = "Small"

[data]
source = "wine"
train = 12
unlabeled = 20

[training]
steps = 20
seeds = 2

[grid]
learning_rate = [0.01, 100]

[[optimizers]]
kind = "sgd"

[[figures]]
kind = "sensitivity"
metric = "test_loss"
"""


def edited(*changes):
    """SMALL with each (old, new) pair of `changes` replaced."""
    text = SMALL
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def with_network(kind, network, *changes):
    return edited(*changes) + f'[features]\nkind = "{kind}"\n[network]\n{network}\n'
