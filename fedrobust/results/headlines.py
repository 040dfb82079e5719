"""A run's answers to a user's first questions. The terminal, the run's page and the dashboard all show these."""

from collections import Counter
from dataclasses import dataclass, replace

from fedrobust.core.text import shown
from fedrobust.evaluation.intervals import interval
from fedrobust.results.rates import EQUAL_ESCAPES, ESCAPES, FALSE_ALARMS, honest_sites, images_behind, rate_over_images
from fedrobust.results.summary import Summary
from fedrobust.results.verdict import CANNOT_TELL, DONT, FEDERATE

ANSWERS = {FEDERATE: "Yes", DONT: "No", CANNOT_TELL: "Cannot tell yet"}
_MOST = 0.5  # of the defects


@dataclass(frozen=True)
class Headline:
    question: str
    answer: str
    evidence: str


def verdict_of(site: Summary) -> Summary | None:
    found: Summary | None = site["verdict"] or site.get("verdict_on_common_test")
    return found


def _independent_parts(category: Summary, rate: str) -> int:
    """The parts or lots behind a rate. Sites that share a test set add none."""
    tally = "false_alarms" if rate == FALSE_ALARMS else "caught"
    sites = [site for site in honest_sites(category) if site["federated"][rate] is not None]
    counts = [
        verdict[tally]["groups"] if (verdict := verdict_of(site)) else images_behind(site, rate) for site in sites
    ]
    have_own_tests = any(site.get("has_own_test") or site["verdict"] for site in sites)
    return sum(counts) if have_own_tests else max(counts)


def _mistakes(category: Summary, rate: str) -> Headline:
    question = "How many good parts are rejected?" if rate == FALSE_ALARMS else "How many defects pass?"
    parts = "good" if rate == FALSE_ALARMS else "defective"
    federated = rate_over_images(category, "federated", rate)
    if federated is None:
        return Headline(question, "Not measured", f"It takes {parts} test images, and a threshold.")
    groups = _independent_parts(category, rate)
    low, high = interval(federated * groups, groups)
    evidence = f"From {groups:,} independent {parts} parts or lots, so with 95% confidence {low:.0%} to {high:.0%}."
    if not _is_one_site(category):
        evidence += f" Going alone: {shown(rate_over_images(category, 'local', rate), '.1%')}."
    return Headline(question, f"{federated:.1%}", evidence)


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
    """Where most defects pass, that is the answer, unless federating clearly helps."""
    compared = _against_going_alone(category)
    escapes = rate_over_images(category, "federated", ESCAPES)
    if escapes is None or escapes <= _MOST:
        return compared
    if compared.answer.startswith(ANSWERS[FEDERATE]):
        return replace(compared, answer=f"{compared.answer}, but most defects still pass")
    return replace(compared, answer="Not with this model", evidence=f"Most defects pass. {compared.evidence}")


def _against_going_alone(category: Summary) -> Headline:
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


def _cost(category: Summary, twin: str) -> Headline:
    """What the run has lost against its clean twin, which is the arm of that name."""
    causes = {"the attack": category["attackers"], "privacy": category["privacy"]}
    question = f"What did {' and '.join(cause for cause, holds in causes.items() if holds)} cost?"
    ours, clean, alone = (rate_over_images(category, arm, EQUAL_ESCAPES) for arm in ("federated", twin, "local"))
    if ours is None or clean is None:
        return Headline(question, "Not measured", "It takes good and defective test images.")
    without = "without them" if all(causes.values()) else "without it"
    evidence = (
        f"At equal false alarms {ours:.1%} of the defects pass, {clean:.1%} when the same sites federate {without}, "
        f"and {shown(alone, '.1%')} when each goes alone."
    )
    rates = [rate_over_images(category, arm, rate) for arm in ("federated", twin) for rate in (ESCAPES, FALSE_ALARMS)]
    if None not in rates:
        sentence = " At its own threshold the model has {} escapes and {} false alarms, against {} and {}."
        evidence += sentence.format(*(shown(rate, ".1%") for rate in rates))
    return Headline(question, f"{100 * (ours - clean):+.1f} points of escapes", evidence)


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


def _is_one_site(category: Summary) -> bool:
    """A run that measures one of several sites still has their number in its summary."""
    return bool(category.get("sites", len(category["clients"])) == 1)


def headlines(category: Summary) -> list[Headline]:
    found = [_mistakes(category, ESCAPES), _mistakes(category, FALSE_ALARMS)]
    if not _is_one_site(category):
        found.append(_should_federate(category))
    found += [_cost(category, twin) for twin in ("no_privacy", "no_attack") if category.get(twin)]
    with_sight = [site for site in honest_sites(category) if site.get("sight")]
    return [*found, _smallest_found(with_sight)] if with_sight else found
