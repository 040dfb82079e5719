"""A run's answers to a user's first questions. The terminal, the run's page and the dashboard all show these."""

from collections import Counter
from dataclasses import dataclass

from fedrobust.core.text import shown
from fedrobust.data.truth import GOOD
from fedrobust.evaluation.intervals import interval
from fedrobust.results.summary import Summary
from fedrobust.results.verdict import CANNOT_TELL, DONT, FEDERATE

ANSWERS = {FEDERATE: "Yes", DONT: "No", CANNOT_TELL: "Cannot tell yet"}


@dataclass(frozen=True)
class Headline:
    question: str
    answer: str
    evidence: str


@dataclass(frozen=True)
class ErrorRate:
    """The share of defects that pass, or of good parts that are rejected.

    Attributes:
        groups: The independent parts or lots behind it. Sites that share a test set add none.
        is_pooled: It counts all sites' own test images together, and is no mean over the sites.
    """

    federated: float
    alone: float | None
    groups: int
    is_pooled: bool = False


def honest_sites(category: Summary) -> list[Summary]:
    """The sites that did not attack, in the order of their numbers."""
    numbers = sorted(map(int, category["clients"]))
    return [category["clients"][str(number)] for number in numbers if number not in category["attackers"]]


def verdict_of(site: Summary) -> Summary | None:
    found: Summary | None = site["verdict"] or site.get("verdict_on_common_test")
    return found


def _pooled_rate(counts: Summary, defective: bool) -> ErrorRate:
    def share_wrong(arm: str) -> float:
        rejected: float = counts[arm]["count"] / counts["images"]
        return 1 - rejected if defective else rejected

    return ErrorRate(share_wrong("federated"), share_wrong("local"), counts["groups"], is_pooled=True)


def error_rate(category: Summary, defective: bool) -> ErrorRate | None:
    """The escapes, or else the false alarms, if they were measured."""
    figure = "escape_rate" if defective else "false_alarm_rate"
    tally = "caught" if defective else "false_alarms"
    if category["federated"][figure] is None:
        return None
    sites = honest_sites(category)
    # A site whose model alone has no threshold is in no verdict, but its mistakes count too.
    counts_all = all(site["verdict"] for site in sites if site["federated"][figure] is not None)
    if category.get("verdict") and counts_all:
        return _pooled_rate(category["verdict"][tally], defective)

    images = [sum(n for kind, n in site["test_images"].items() if (kind != GOOD) == defective) for site in sites]
    if sites[0].get("verdict_on_common_test"):
        groups = sites[0]["verdict_on_common_test"][tally]["groups"]
    elif all(site["verdict"] for site in sites):
        groups = sum(images)
    else:
        groups = max(images)
    return ErrorRate(category["federated"][figure], category["local"][figure], groups)


def _mistakes(category: Summary, defective: bool) -> Headline:
    question = "How many defects pass?" if defective else "How many good parts are rejected?"
    parts = "defective" if defective else "good"
    rate = error_rate(category, defective)
    if not rate:
        return Headline(question, "Not measured", f"It takes {parts} test images, and a threshold.")
    low, high = interval(rate.federated * rate.groups, rate.groups)
    evidence = ["Over all sites' test images together."] if rate.is_pooled else []
    evidence += [
        f"From {rate.groups:,} independent {parts} parts or lots, so with 95% confidence {low:.0%} to {high:.0%}.",
        f"Going alone: {shown(rate.alone, '.1%')}.",
    ]
    return Headline(question, f"{rate.federated:.1%}", " ".join(evidence))


def _what_would_settle(verdict: Summary) -> str:
    needed = {
        "defective": verdict["caught"].get("more_groups_needed"),
        "good": verdict["false_alarms"].get("more_groups_needed"),
    }
    more = [f"{count:,} more {kind} parts or lots" for kind, count in needed.items() if count]
    if not more or verdict["verdict"] != CANNOT_TELL:
        return ""
    return f" Roughly {' and '.join(more)} would settle it."


def _should_federate(category: Summary) -> Headline:
    question = "Should we federate?"
    whole = category.get("verdict")
    if whole:
        evidence = f"Over all sites together, {whole['reason']}.{_what_would_settle(whole)}"
        return Headline(question, ANSWERS[whole["verdict"]], evidence)

    sites = honest_sites(category)
    verdicts = list(filter(None, map(verdict_of, sites)))
    if not verdicts:
        return Headline(question, "Cannot tell", "This run holds no image-by-image comparison with going alone.")
    ((reason, count),) = Counter(verdict["reason"] for verdict in verdicts).most_common(1)
    usual = next(verdict for verdict in verdicts if verdict["reason"] == reason)
    agreed = sum(verdict["verdict"] == usual["verdict"] for verdict in verdicts)
    answer = ANSWERS[usual["verdict"]]
    if agreed < len(sites):
        answer += f", for {agreed} of {len(sites)} sites"
    return Headline(question, answer, f"At {count} of {len(sites)} sites, {reason}.{_what_would_settle(usual)}")


def _cost_of_the_attack(category: Summary) -> Headline:
    question = "What did the attack cost?"
    attacked = category["federated"]["escapes_at_false_alarm_rate"]
    honest = category["no_attack"]["escapes_at_false_alarm_rate"]
    if attacked is None or honest is None:
        return Headline(question, "Not measured", "It takes good and defective test images.")
    evidence = (
        f"At equal false alarms {attacked:.1%} of the defects pass, and {honest:.1%} when the same sites train with "
        "nobody lying."
    )
    return Headline(question, f"{100 * (attacked - honest):+.1f} points of escapes", evidence)


def _cost_of_privacy(category: Summary) -> Headline:
    question = "What did privacy cost?"
    private, plain, alone = (category[arm] for arm in ("federated", "no_privacy", "local"))
    at_equal_alarms = [arm["escapes_at_false_alarm_rate"] for arm in (private, plain, alone)]
    if None in at_equal_alarms:
        return Headline(question, "Not measured", "It takes good and defective test images.")
    evidence = (
        "At equal false alarms {:.1%} of the defects pass, {:.1%} when the same sites federate with no privacy, and "
        "{:.1%} when each goes alone."
    ).format(*at_equal_alarms)
    at_thresholds = [arm[rate] for arm in (private, plain) for rate in ("escape_rate", "false_alarm_rate")]
    if None not in at_thresholds:
        evidence += (
            " At its own threshold the private model has {:.1%} escapes and {:.1%} false alarms, against {:.1%} and "
            "{:.1%} with no privacy."
        ).format(*at_thresholds)
    return Headline(question, f"{100 * (at_equal_alarms[0] - at_equal_alarms[1]):+.1f} points of escapes", evidence)


def _size(sight: Summary) -> str:
    return f"{sight['px']} pixels" + (f" ({sight['mm']:,.4g} mm)" if sight["mm"] else "")


def _smallest_found(sites: list[Summary]) -> Headline:
    """The answer is that of the site that sees least."""

    def coarseness(site: Summary) -> tuple[bool, float]:
        return not site["sight"]["is_found"], site["sight"]["mm" if has_scale else "px"]

    has_scale = all(site["sight"]["mm"] for site in sites)
    worst = max(sites, key=coarseness)
    sight = worst["sight"]
    where = f"At site {worst['name']}, which sees least, the" if len(sites) > 1 else "The"
    evidence = (
        f"{where} model caught {sight['caught']} of {sight['drawn']} black or white specks of that size, drawn on "
        "a few held-out good photos where they have detail. So few specks make this a rough figure, and a fainter "
        "defect must be larger."
    )
    short = [site["name"] for site in sites if _misses_what_matters(site["sight"])]
    if short:
        evidence += f" The smallest defect that you named is not found at {', '.join(short[:10])}."
    answer = _size(sight) if sight["is_found"] else f"Not even {_size(sight)}"
    return Headline("How small a defect is found?", answer, evidence)


def _misses_what_matters(sight: Summary) -> bool:
    return bool(sight["asked_px"]) and (not sight["is_found"] or sight["px"] > sight["asked_px"])


def headlines(category: Summary) -> list[Headline]:
    found = [_should_federate(category), _mistakes(category, defective=True), _mistakes(category, defective=False)]
    with_sight = [site for site in honest_sites(category) if site.get("sight")]
    if with_sight:
        found.append(_smallest_found(with_sight))
    if category.get("no_privacy"):
        found.append(_cost_of_privacy(category))
    return [*found, _cost_of_the_attack(category)] if category.get("no_attack") else found
