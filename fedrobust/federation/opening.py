"""Makes a site, private or not as its config says, from its plan or from its folder."""

from dataclasses import fields, replace
from pathlib import Path

from fedrobust.core.errors import require
from fedrobust.features.store import FeatureStore
from fedrobust.federation.private_site import PrivateSite
from fedrobust.federation.site import FORMAT, SITE_FILE, Site
from fedrobust.planning.plan import Plan, SitePlan


def as_configured(site: Site) -> Site:
    """The same site, as a `PrivateSite` if its config has privacy."""
    site_class = PrivateSite if site.config.privacy else Site
    return site_class(**{field.name: getattr(site, field.name) for field in fields(Site)})


def without_privacy(site: Site) -> Site:
    """The site as it would work alone, where nothing leaves it."""
    if not site.config.privacy:
        return site
    return as_configured(replace(site, config=site.config.without("differential_privacy")))


def site_of(plan: Plan, planned: SitePlan, store: FeatureStore) -> Site:
    """The site that a plan describes. It is told nothing of any attack."""
    site = Site(
        number=planned.number,
        enrolled=plan.schedule.enrolled,
        category=plan.category.name,
        photos=planned.photos,
        held_out=planned.held_out,
        defects=planned.teaching,
        store=store,
        config=plan.config.without("attack").model_copy(update={"data": plan.config.data.at_site(planned.name)}),
        own_threshold=plan.own_thresholds,
        notes=plan.model_notes,
        spent=planned.spent,
        suspects=planned.findings.suspects,
        accepted=planned.accepted,
    )
    return as_configured(site)


def open_site(folder: Path, run: str, number: int) -> Site:
    """The site that joined `folder / run`. The run's name comes from a message."""
    require(run.replace("_", "").isalnum(), f"{run!r} is not the name of a job")
    path = folder / run / str(number) / SITE_FILE
    require(path.exists(), f"{path}: is not there; every Ray node must see the output folder at the same path")
    return as_configured(FORMAT.validate_json(path.read_bytes()))
