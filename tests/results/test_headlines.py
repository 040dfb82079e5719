"""The figures that a run shows first."""

from fedrobust.results.headlines import error_rate


def test_a_site_that_is_in_no_verdict_still_counts_in_the_escapes():
    verdict = {"caught": {"images": 4, "groups": 4, "federated": {"count": 4}, "local": {"count": 4}}}

    def site(escape_rate, verdict):
        return {"federated": {"escape_rate": escape_rate}, "verdict": verdict, "test_images": {"defective": 4}}

    category = {
        "clients": {"0": site(0.0, verdict), "1": site(1.0, None)},
        "attackers": [],
        "verdict": verdict,
        "federated": {"escape_rate": 0.5},
        "local": {"escape_rate": 0.0},
    }
    assert error_rate(category, defective=True).federated == 0.5
