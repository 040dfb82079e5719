"""Applies the check of labels to a plan, so that suspects reach no model and no threshold."""

from dataclasses import replace

from fedrobust.data.confirmed import Confirmed
from fedrobust.data.holdout import all_but
from fedrobust.detector.label_check import Findings, LabelCheck
from fedrobust.features.store import FeatureStore
from fedrobust.planning.plan import Plan, SitePlan


def _findings(plan: Plan, site: SitePlan, store: FeatureStore) -> Findings:
    good = [*site.held_out, *site.photos]
    contradicted = [photo for photo in good if photo.contradicted]
    if not plan.config.data.check_labels:
        return Findings(suspects=tuple(contradicted))
    confirmed = Confirmed(plan.config.data.confirmed_good)
    own_test = site.test if site.own_test else []
    tested_as_good = [s.photo for s in own_test if not s.defective and s.photo.path not in confirmed]
    defective = [*site.teaching, *(sample.photo for sample in own_test if sample.defective)]
    check = LabelCheck(store, all_but(good, contradicted))
    findings = check.findings(tested_as_good, list(dict.fromkeys(defective)))
    return replace(findings, suspects=(*findings.suspects, *contradicted))


def _checked(plan: Plan, site: SitePlan, store: FeatureStore) -> SitePlan:
    findings = _findings(plan, site, store)
    if set(findings.suspects).issuperset(site.photos):
        return site
    index_of = dict(zip([*site.held_out, *site.photos], site.indices, strict=True))
    held_out = all_but(site.held_out, findings.suspects)
    photos = all_but(site.photos, findings.suspects)
    indices = [index_of[photo] for photo in (*held_out, *photos, *findings.suspects)]
    return replace(site, indices=indices, photos=photos, held_out=held_out, findings=findings)


def with_labels_checked(plan: Plan, store: FeatureStore) -> Plan:
    """The plan in which each site has set its suspects aside. Each decides from its own photos alone."""
    return replace(plan, sites=[_checked(plan, site, store) for site in plan.sites])
