"""Metrics where some column or class has nothing to score."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from jaxdl import metrics

SCORES = np.array([[0.9, 0.2], [0.4, 0.7], [0.6, 0.1], [0.3, 0.5]])


def binary(scores, labels):
    metric = metrics.Binary(2, probabilities=True)
    metric.add(np.zeros_like(scores), scores, np.transpose(labels), np.ones(4))
    return metric.result()


def test_a_unit_with_one_class_is_left_out_of_the_aucs():
    first = [1, 1, 0, 0]
    found = binary(SCORES, [first, [0] * 4])
    assert found["auc"] == pytest.approx(roc_auc_score(first, SCORES[:, 0]))
    assert found["pr_auc"] == pytest.approx(average_precision_score(first, SCORES[:, 0]))
    assert np.isnan(binary(SCORES, [[1] * 4, [0] * 4])["auc"])


def test_scores_of_nan_do_not_pass_for_good_ones():
    assert np.isnan(binary(SCORES * [1, np.nan], [[1, 1, 0, 0]] * 2)["auc"])
    metric, scores = metrics.Multiclass(3, top_k=2), np.full((2, 3), np.nan)
    metric.add(scores, scores, np.array([1, 2]), np.ones(2))
    assert metric.result()["top_2_accuracy"] == 0
