"""The shares of test images that a run's models get wrong, counted over all honest sites' images together."""

from fedrobust.data.truth import GOOD
from fedrobust.results.summary import Summary

ESCAPES = "escape_rate"
FALSE_ALARMS = "false_alarm_rate"
EQUAL_ESCAPES = "escapes_at_false_alarm_rate"


def honest_sites(category: Summary) -> list[Summary]:
    """The sites that did not attack, in the order of their numbers."""
    numbers = sorted(map(int, category["clients"]))
    return [category["clients"][str(number)] for number in numbers if number not in category["attackers"]]


def images_behind(site: Summary, rate: str) -> int:
    """The site's good test images for the false alarms, and its defective ones for either kind of escapes."""
    return sum(count for kind, count in site["test_images"].items() if (kind == GOOD) == (rate == FALSE_ALARMS))


def rate_over_images(category: Summary, arm: str, rate: str) -> float | None:
    """An image counts once for each site that is tested on it. None if no site has that figure."""
    sites = [site for site in honest_sites(category) if site.get(arm, {}).get(rate) is not None]
    images = sum(images_behind(site, rate) for site in sites)
    wrong = sum(site[arm][rate] * images_behind(site, rate) for site in sites)
    return wrong / images if images else None
