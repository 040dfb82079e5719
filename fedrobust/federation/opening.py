"""Makes a site of the class that its kind of model and its privacy call for, from its plan or from its folder."""

from dataclasses import fields, replace
from pathlib import Path

from fedrobust.core.errors import require
from fedrobust.features.store import FeatureStore
from fedrobust.federation.lesson_site import LessonSite, PrivateLessonSite
from fedrobust.federation.private_site import PrivateSite
from fedrobust.federation.site import FORMAT, SITE_FILE, Site
from fedrobust.planning.plan import Plan, SitePlan


def of_its_class(site: Site) -> Site:
    plain, private = (LessonSite, PrivateLessonSite) if site.config.lessons else (Site, PrivateSite)
    return (private if site.config.privacy else plain)(*(getattr(site, field.name) for field in fields(Site)))


def site_of(plan: Plan, planned: SitePlan, store: FeatureStore) -> Site:
    """It is told nothing of any attack."""
    images, config = (planned.photos, planned.held_out, planned.teaching), plan.config.without("attack")
    about = planned.number, plan.schedule.enrolled, plan.category.name
    site = Site(*about, *images, store, config, plan.own_thresholds, plan.model_notes)
    return of_its_class(replace(site, spent=planned.spent, suspects=planned.findings.suspects))


def open_site(folder: Path, run: str, number: int) -> Site:
    """The site that joined `folder / run`. The run's name comes from a message."""
    require(run.replace("_", "").isalnum(), f"{run!r} is not the name of a job")
    path = folder / run / str(number) / SITE_FILE
    require(path.exists(), f"{path}: is not there; every Ray node must see the output folder at the same path")
    return of_its_class(FORMAT.validate_json(path.read_bytes()))
