"""How far the difference between two methods' errors on the same rows could be chance."""

import numpy as np


def paired_interval(differences: np.ndarray, classify: bool) -> tuple[float, float]:
    """The 95% interval of the mean, from differences of shape (repeats, rows).

    A repeat scores the same rows again, so it adds no evidence of its own.
    """
    from scipy import stats

    each, n = differences.mean(0), differences.shape[1]
    # Errors come in whole rows; a continuity correction keeps a few from passing for a gain.
    half = stats.t.ppf(0.975, n - 1) * stats.sem(each) + classify / n
    low, high = each.mean() - half, each.mean() + half
    if classify:
        # Clopper and Pearson's interval for the share of losses among the rows on which the two
        # disagree. It excludes a half just when McNemar's exact test finds a difference.
        losses, wins = (np.sum(sign * differences > 0) / len(differences) for sign in (1, -1))
        least = stats.beta.ppf(0.025, losses, wins + 1) if losses else 0
        most = stats.beta.ppf(0.975, losses + 1, wins) if wins else 1
        low = min(low, (2 * least - 1) * (losses + wins) / n)
        high = max(high, (2 * most - 1) * (losses + wins) / n)
    return float(low), float(high)
