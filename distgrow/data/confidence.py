"""The 95% confidence interval that stands beside every reported metric."""

import math

import numpy as np

_NORMAL_QUANTILE = 1.96


def margin_of_error(values: np.ndarray, groups: np.ndarray) -> float:
    """Half the width of the interval around the mean of `values`, which differ by at most one.

    `groups` numbers each value's group, such as its user. A group's values are not independent, so the groups
    are the sample: this is the normal interval with the cluster-robust standard error.
    """
    group_count = len(np.unique(groups))
    if group_count < 2:
        return 1.0
    if values.min() == values.max():  # no spread to estimate from: the rule of three
        return min(1.0, 3 / group_count)
    residuals = np.bincount(groups, values - values.mean())
    spread = float(np.linalg.norm(residuals)) * math.sqrt(group_count / (group_count - 1))
    return _NORMAL_QUANTILE * spread / len(values)
