"""The rows of robustness_evaluation.py: textbook attacks on updates, with no Flower in between."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.config.keys import Config
from fedrobust.core.progress import log, stage
from fedrobust.data.layout import Category
from fedrobust.features.cache import ArrayCache
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.planning.assignment import make_plan
from fedrobust.results.figures import measure
from fedrobust.robustness import CoordinateMedianAggregator, ModelPoisoningAttack, ZScoreDetector
from fedrobust.robustness.attacks import attacker_count
from fedrobust.robustness.defences import RuleInputs, merge_banks
from fedrobust.scoring.cached import Scoring

Row = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """One run's honest updates. `standardise` maps them to mean 0 and deviation 1, which the deviations assume."""

    updates: list[np.ndarray]
    standardise: Callable[[np.ndarray], np.ndarray] = np.asarray
    accuracy: Callable[[np.ndarray], Row] = lambda bank: {}


def gaussian_trial(seed: int, clients: int, rows: int, dim: int) -> Trial:
    return Trial(list(np.random.default_rng(seed).standard_normal((clients, rows, dim), np.float32)))


def image_trial(config: Config, category: Category, rows: int, scratch: Path) -> Trial:
    plan = make_plan(config, category)
    store = plan.open_store(ArrayCache(scratch))
    updates = [store.bank(site.photos, rows, config.seed) for site in plan.sites]
    honest = np.concatenate(updates)
    scoring = Scoring(store, keep=True)

    def accuracy(bank: np.ndarray) -> Row:
        model = MemoryBank.of(bank)
        figures = measure(scoring, model, category.test, 0.3, scoring.grids(model, [s.photo for s in category.test]))
        return {"image_auroc": figures["image_auroc"], "auc_spro_0.3": figures["auc_spro"]["0.3"]}

    return Trial(updates, lambda bank: (bank - honest.mean(0)) / honest.std(0).clip(1e-6), accuracy)


def _measure(trial: Trial, bank: np.ndarray, liars: set[int], flagged: set[int]) -> Row:
    def share(part: float, whole: float) -> float:
        return part / whole if whole else 0.0

    values = trial.standardise(bank)
    found = len(flagged & liars)
    return {
        "mean_deviation": abs(float(values.mean())),
        "std_deviation": abs(float(values.std()) - 1),
        "max_deviation": float(np.abs(values).max()),
        "tpr": share(found, len(liars)),
        "fpr": share(len(flagged - liars), len(trial.updates) - len(liars)),
        "precision": share(found, len(flagged)),
        "f1": share(2 * found, len(flagged) + len(liars)),
    } | trial.accuracy(bank)


def _three_ways(
    trial: Trial, seed: int, fraction: float, attack: str, bank_size: int, threshold: float
) -> Iterator[Row]:
    """Robust with scoring, robust without, and standard."""
    n = len(trial.updates)
    updates = trial.updates
    liars = set(range(attacker_count(n, fraction, least=0)))
    if liars:
        updates = ModelPoisoningAttack(attack, seed=seed).apply(updates, sorted(liars))
    flagged = {score.client_id for score in ZScoreDetector(threshold).score_clients(updates) if score.is_outlier}
    median = CoordinateMedianAggregator(len(updates[0]), seed)
    for left_out in (flagged, set[int]()):
        yield _measure(
            trial, median.aggregate([u for i, u in enumerate(updates) if i not in left_out])[0], liars, left_out
        )
    inputs = RuleInputs(range(n), [1] * n, 0, n, bank_size, seed, Search.best(), latest=updates)
    yield _measure(trial, merge_banks("federated_coreset", updates, inputs, {}).rows, liars, set())


def scenario_rows(
    trials: dict[int, Trial], fractions: Sequence[float], attacks: Sequence[str], bank_size: int, threshold: float
) -> list[Row]:
    """Three rows for each scenario, each the mean over the trials, which are given by seed."""
    scenarios = [(0.0, "none"), *product(fractions, attacks)]
    rows = []
    first = next(iter(trials.values()))
    for fraction in fractions:
        if fraction and not attacker_count(len(first.updates), fraction, least=0):
            log.warning(
                "%g of %d clients is less than one, so nobody attacks in those rows", fraction, len(first.updates)
            )
    with stage("scenarios", len(scenarios)) as advance:
        for fraction, attack in scenarios:
            runs = [list(_three_ways(t, seed, fraction, attack, bank_size, threshold)) for seed, t in trials.items()]
            for (robust, scored), *results in zip(((True, True), (True, False), (False, False)), *runs, strict=True):
                row = {"malicious_fraction": fraction, "attack_type": attack, "use_robust": robust}
                row |= {"use_client_scoring": scored, "num_clients": len(first.updates)}
                row |= {"feature_dim": first.updates[0].shape[1], "num_runs": len(trials)}
                means = {
                    k: None if v is None else float(np.mean([r[k] for r in results])) for k, v in results[0].items()
                }
                rows.append(row | means)
            advance(1)
    return rows
