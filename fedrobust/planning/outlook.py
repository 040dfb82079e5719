"""Whether a private run can pay, from the counts of its sites and photos alone."""

import math
from dataclasses import replace

from fedrobust.methods import Method
from fedrobust.planning.plan import Plan
from fedrobust.privacy.guarantee import MAX_SECURE_SITES, PrivacyGuarantee


def _photos_that_pay(method: Method, guarantee: PrivacyGuarantee) -> int | None:
    noise_of_all_sites = guarantee.site_std(share=1, length=1) * math.sqrt(guarantee.sites)
    return method.photos_that_pay(noise_of_all_sites)


def _units(plan: Plan, method: Method) -> tuple[int, str]:
    """How many terms the release that matters would have, and what they are called."""
    kind = "good" if method.sends_of_good_photos else "defective"
    photos = [photo for site in plan.honest for photo in (site.photos if kind == "good" else site.teaching)]
    if method.settings.protects_groups:
        return len({photo.group for photo in photos}), f"groups of {kind} images"
    return len(photos), f"{kind} images"


def can_pay(plan: Plan, method: Method) -> bool:
    """True also where the method cannot say."""
    guarantee = plan.config.guarantee(plan.schedule.enrolled)
    return not guarantee or _units(plan, method)[0] >= (_photos_that_pay(method, guarantee) or 0)


def privacy_outlook(plan: Plan, method: Method) -> str:
    """In words, or nothing if the run is not private or its method cannot say. `method` knows its patches' shape."""
    guarantee = plan.config.guarantee(plan.schedule.enrolled)
    needed = guarantee and _photos_that_pay(method, guarantee)
    if not guarantee or not needed:
        return ""
    count, units = _units(plan, method)
    verdict = "can pay" if count >= needed else "is unlikely to pay"
    if_faint = "" if method.sends_of_good_photos else " (several times as many if they are faint)"
    text = (
        f"privacy: epsilon {guarantee.epsilon:g} {verdict}. With {plan.config.differential_privacy.noise} noise among "
        f"{guarantee.sites} sites it takes about {needed:,} {units} in all{if_faint}, and there are {count:,}."
    )
    if count >= needed or guarantee.shared or not 2 <= guarantee.sites <= MAX_SECURE_SITES:
        return text
    needed_once = _photos_that_pay(method, replace(guarantee, shared=True))
    return f"{text} With noise: shared, which trusts the coordinator, it would take about {needed_once:,}."
