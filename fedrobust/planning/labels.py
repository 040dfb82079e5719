"""Applies the check of labels to a plan, so that suspects reach no model and no threshold."""

from dataclasses import replace

from fedrobust.data.confirmed import Confirmed
from fedrobust.detector.label_check import LabelCheck
from fedrobust.features.store import FeatureStore
from fedrobust.planning.plan import Plan, SitePlan


def _checked(plan: Plan, site: SitePlan, store: FeatureStore) -> SitePlan:
    good = [*site.held_out, *site.photos]
    confirmed = Confirmed(plan.config.data.confirmed_good)
    own_test = site.test if site.own_test else []
    tested_as_good = [s.photo for s in own_test if not s.defective and s.photo.path not in confirmed]
    defective = [*site.teaching, *(sample.photo for sample in own_test if sample.defective)]
    findings = LabelCheck(store, good).findings(tested_as_good, list(dict.fromkeys(defective)))

    suspects = set(findings.suspects)
    if suspects.issuperset(site.photos):
        return site
    index_of = dict(zip(good, site.indices, strict=True))
    held_out = [photo for photo in site.held_out if photo not in suspects]
    photos = [photo for photo in site.photos if photo not in suspects]
    indices = [index_of[photo] for photo in (*held_out, *photos, *findings.suspects)]
    return replace(site, indices=indices, photos=photos, held_out=held_out, findings=findings)


def with_labels_checked(plan: Plan, store: FeatureStore) -> Plan:
    """The plan in which each site has set its suspects aside. Each decides from its own photos alone."""
    if not plan.config.data.check_labels:
        return plan
    return replace(plan, sites=[_checked(plan, site, store) for site in plan.sites])
