"""The figures that a run shows first."""

import pytest

from fedrobust.results.headlines import headlines
from fedrobust.results.rates import ESCAPES, rate_over_images

_OPEN = {"verdict": "cannot tell", "reason": "they differ by chance"}


def site(defects, escapes, in_verdict=True):
    figures = {"escape_rate": escapes, "false_alarm_rate": 0.0}
    verdict = _OPEN | {"caught": {"groups": defects}, "false_alarms": {"groups": 10}}
    images = {"defective": defects, "good": 10}
    return {"federated": figures, "local": figures, "verdict": verdict if in_verdict else None, "test_images": images}


def category(*sites):
    return {"clients": dict(zip("0123", sites, strict=False)), "attackers": [], "verdict": sites[0]["verdict"]}


def test_every_test_image_counts_alike_whether_or_not_its_site_is_in_a_verdict():
    found = category(site(30, 0.1), site(10, 0.9, in_verdict=False))
    assert rate_over_images(found, "federated", ESCAPES) == pytest.approx(12 / 40)
    assert headlines(found)[0].answer == "30.0%" and "From 40 independent" in headlines(found)[0].evidence


def test_a_model_that_passes_most_defects_says_so_first_and_not_that_it_cannot_tell():
    first, _, federate = headlines(category(site(25, 0.96), site(25, 0.96)))
    assert (first.question, first.answer) == ("How many defects pass?", "96.0%")
    assert federate.answer == "Not with this model" and federate.evidence.startswith("Most defects pass")
    assert headlines(category(site(25, 0.2), site(25, 0.2)))[2].answer == "Cannot tell yet"


def test_one_plant_is_not_asked_whether_to_federate():
    said = str(headlines(category(site(25, 0.2))))
    assert "federate" not in said and "alone" not in said
