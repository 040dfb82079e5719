"""The image classifier that serves as a baseline."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from fedrobust import load_model
from fedrobust.bank.search import Search
from fedrobust.core.errors import FedRobustError
from fedrobust.methods.classifier.method import descend
from fedrobust.methods.classifier.model import LinearClassifier, pooled


def test_its_training_reaches_the_balanced_logistic_regression_of_scikit_learn():
    rng = np.random.default_rng(0)
    good, defective = rng.normal(0, 1, (40, 6)), rng.normal(0.7, 1, (7, 6))
    with_bias = [np.column_stack([inputs, np.ones(len(inputs))]) for inputs in (good, defective)]
    found = descend(np.zeros(7), *with_bias, steps=5000, weight_decay=0.1)
    oracle = LogisticRegression(C=1 / (0.1 * 47), class_weight="balanced", tol=1e-10)
    oracle.fit(np.vstack([good, defective]), [0] * 40 + [1] * 7)
    np.testing.assert_allclose(found, [*oracle.coef_[0], *oracle.intercept_], atol=1e-4)


def test_its_map_peaks_at_the_score_of_the_pooled_features():
    rng = np.random.default_rng(0)
    model = LinearClassifier(rng.normal(size=8), rng.uniform(1, 2, 8), rng.normal(size=9))
    patches = rng.standard_normal((3, 5, 4), np.float32)
    logit = (model.inputs(pooled(patches.reshape(15, 4))[None]) @ model.weights).item()
    grid = LinearClassifier.load(model.dump()).scorer(Search.best())(patches)
    assert grid.shape == (3, 5) and grid.min() >= 0
    assert grid.max() == pytest.approx(-np.log(1 - expit(logit)), rel=1e-4)


def test_sites_train_it_by_fedavg_and_the_saved_model_decides(run, parts, tmp_path):
    settings = {"model.detector": "classifier", "model.params": {"rounds": 3}, "data.defects_per_site": 2}
    settings |= {"federated.num_clients": 3, "aggregation.strategy": "fedavg"}
    found = run(**settings)
    assert found["federated"]["image_auroc"] > 0.7 and sum(found["clients"]["0"]["test_images"].values()) == 18
    assert load_model(tmp_path / "out/plate").predict(next(parts.glob("plate/test/good/*"))).is_defective is not None
    with pytest.raises(FedRobustError, match=r"differential_privacy: .* no bound"):
        run(**settings, differential_privacy={"epsilon": 5})
