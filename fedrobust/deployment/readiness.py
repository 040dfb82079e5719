"""How a real site gets ready for a round, under the service and in a Flower app alike."""

from fedrobust.core.notes import NoteType
from fedrobust.core.progress import log
from fedrobust.deployment.discretion import with_images_embedded
from fedrobust.features.store import FeatureStore
from fedrobust.planning.labels import with_labels_checked
from fedrobust.planning.plan import Plan


def made_ready(plan: Plan, store: FeatureStore) -> Plan:
    """The site's plan once its photos are embedded and their labels checked."""
    return with_labels_checked(with_images_embedded(plan, store), store)


def log_findings(plan: Plan) -> None:
    """Name in the site's own log what is doubtful about its data. Notes on a test are left to the verdict."""
    for note in plan.notes:
        if note.type != NoteType.TEACHING:
            log.warning("%s", note)
    for finding in plan.sites[0].findings.notes():
        log.warning("%s", finding)
