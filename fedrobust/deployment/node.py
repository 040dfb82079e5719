"""A site of a deployment. Its images, its own bank and its verdict stay in its own folders.

Each message is handled by a new process, so all that must last is kept in the site's output folder.
"""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict

from fedrobust.clients.app import client_app, site_number
from fedrobust.config.files import overridden, read_settings
from fedrobust.config.keys import AGREED, Config
from fedrobust.core.errors import FedRobustError, require, unknown
from fedrobust.core.files import write_text
from fedrobust.core.folder import SCRATCH
from fedrobust.core.hashing import digest
from fedrobust.core.progress import log, show_progress
from fedrobust.core.schema import validate
from fedrobust.deployment import terms
from fedrobust.deployment.discretion import (
    answer_on_the_record,
    at_a_fixed_time,
    default_ledger,
    gather_ledgers,
)
from fedrobust.deployment.full_terms import as_stored
from fedrobust.deployment.readiness import log_findings, made_ready
from fedrobust.detector.label_check import Findings
from fedrobust.detector.storage import MODEL_FILE
from fedrobust.features.cache import ArrayCache
from fedrobust.federation.opening import open_site, site_of
from fedrobust.federation.site import Site
from fedrobust.planning.assignment import make_plan
from fedrobust.planning.cautions import majority_notes
from fedrobust.planning.plan import Plan, SitePlan
from fedrobust.planning.privacy import check_lifetime, with_lasting_ledger, within_budget
from fedrobust.planning.sources import load_categories, load_site
from fedrobust.privacy.ledger import Refusal
from fedrobust.results.assess import Assessment
from fedrobust.results.outputs import write_record
from fedrobust.results.terminal import verdict_lines
from fedrobust.results.verdict import Evidence
from fedrobust.scoring.cached import Scoring
from fedrobust.transport import protocol

_PATHS = {"data_root": "data.root", "manifest": "data.manifest", "weights": "model.weights", "output_dir": "output.dir"}
_VERDICT = "verdict.txt"
_APPS_CONFIG = Path("app/config.yaml")  # where docs/deployment.md has the site keep its copy of the app
_SHARE_VERDICT = "share_verdict"
_KEYS = (protocol.SITE, "num-partitions", terms.CONFIG, _SHARE_VERDICT, *_PATHS)


def _is_real(context: Context) -> bool:
    """Whether the node is a site. One of Flower's simulated nodes takes its share of the config's data instead."""
    ray = sys.modules.get("ray")  # Flower simulates nodes inside Ray, and a SuperNode never starts it
    is_simulated = ray and ray.is_initialized() and "num-partitions" in context.node_config
    return not is_simulated or bool(context.node_config.keys() & {*_PATHS, terms.CONFIG})


def _config(context: Context) -> Config:
    """A real site's settings come from its own file alone, so that no server can choose what it sends."""
    node = context.node_config
    for key in node:
        require(key in _KEYS, f"--node-config: {unknown('key', key, _KEYS)}")
    if _is_real(context):
        require(
            terms.CONFIG in node or _APPS_CONFIG.is_file(),
            f"--node-config: needs {terms.CONFIG}, the site's own copy of the app's config.yaml, as there is no "
            f"{_APPS_CONFIG} in the working folder",
        )
        settings = as_stored(read_settings(str(node.get(terms.CONFIG, _APPS_CONFIG))))
    else:
        settings = terms.read_app_settings(context.run_config[terms.CONFIG])
    paths: dict[str, object] = {dotted: node[key] for key, dotted in _PATHS.items() if key in node}
    if _is_real(context):
        require(
            "output_dir" in node and node.keys() & {"data_root", "manifest"},
            "--node-config: needs output_dir, and data_root or manifest",
        )
        paths = {"data.root": None, "data.manifest": None} | paths
    config = validate(Config, overridden(settings, paths), "--node-config", AGREED)
    sharing = node.get(_SHARE_VERDICT, False)
    require(isinstance(sharing, bool), f"--node-config: {_SHARE_VERDICT} must be true or false, without quotes")
    require(not (sharing and config.privacy), f"--node-config: {_SHARE_VERDICT} sends counts that no privacy covers")
    return with_lasting_ledger(config, default_ledger(config)) if _is_real(context) else config


def _home(context: Context) -> Path:
    out = _config(context).output.dir.absolute()
    return out if _is_real(context) else out / "sites" / str(site_number(context))


def _scratch(context: Context) -> Path:
    """Named after the site's settings as they are now, so that no message can reach a job made under earlier ones."""
    return _home(context) / SCRATCH / digest(_config(context).model_dump_json())[:16]


def _plan(context: Context) -> Plan:
    config = _config(context)
    number = site_number(context)
    terms.schedule_of(config)
    real = _is_real(context)
    category, *others = (load_site if real else load_categories)(config, _scratch(context))
    require(not others, "data.categories: the site has several categories, and a deployment takes one")
    if real:
        return make_plan(config, category, number)
    plan = make_plan(config, category)
    return replace(plan, sites=[site for site in plan.sites if site.number == number])


def _site(context: Context, job: str) -> Site:
    return open_site(_scratch(context), job, site_number(context))


@contextmanager
def _kept_at_the_site() -> Iterator[None]:
    """An error can name an image or count them, so only the site's own log has it."""
    show_progress()
    try:
        yield
        return
    except Refusal:
        raise
    except (FedRobustError, OSError) as error:
        log.error("%s", error)
    except Exception:
        log.exception("the site failed")
    raise FedRobustError("failed; the cause is in that site's own log")


@contextmanager
def _discreetly(context: Context, is_release: bool = False) -> Iterator[None]:
    """Spans each reply: errors stay at the site, and a real private one replies at its fixed time."""
    with _kept_at_the_site(), at_a_fixed_time(_config(context), is_release) if _is_real(context) else nullcontext():
        yield


app = client_app(_site, answer_on_the_record, lambda context: _discreetly(context, is_release=True))


def _within_the_ledger(plan: Plan, job: str, home: Path) -> Plan:
    """A real private site's plan, without the images that have no budget left."""
    gather_ledgers(plan, home / "ledger")  # where the first release kept it
    ledger = plan.config.differential_privacy.ledger(default_ledger(plan.config))
    # Joining again could move an image from one budget to another.
    has_spent = any(entry.site == plan.sites[0].number for entry in ledger.entries(job))
    require(not has_spent, f"{ledger.folder}: {job} has already spent from this ledger; start a new run")
    plan = within_budget(plan)  # one spent image must not decide whether the site takes part
    # A site must not show that it has no defect to release, so only one that releases its good images can run out.
    can_spend = plan.spending(plan.sites[0]) or not plan.method.sends_of_good_photos
    require(can_spend, f"{ledger.folder}: all the site's images have spent their lifetime budget")
    return plan


@app.query(protocol.PREPARE)
def prepare(message: Message, context: Context) -> Message:
    with _discreetly(context):
        home = _home(context)
        scratch = _scratch(context)
        job = terms.job_name(context.run_id)
        for name in (MODEL_FILE, _VERDICT):
            require(not (home / name).exists(), f"{home}: already holds {name}; choose another output_dir")
        plan = _plan(context)
        if _is_real(context) and plan.config.privacy:
            plan = _within_the_ledger(plan, job, home)
        check_lifetime(plan)
        store = plan.open_store(ArrayCache(scratch / "cache"))
        agrees = terms.terms(plan.config, store.spec) == message.content[protocol.CONFIG][terms.TERMS]
        if agrees:
            plan = made_ready(plan, store)
            log_findings(plan)
            site_of(plan, plan.sites[0], store).join(scratch / job).prepare()
    require(agrees, "its config, its backbone's weights or its version of fedrobust differ from the server's")
    return Message(RecordDict(), reply_to=message)


def _as_it_joined(site: Site, plan: Plan) -> SitePlan:
    """The site's plan for its test. Images may have come or gone since it joined; those that it used stay so."""
    (planned,) = plan.sites
    used = {photo.sha256 for photo in (*site.photos, *site.held_out, *site.suspects)}
    on_both_sides = {photo.sha256 for photo in planned.test_photos} & {photo.sha256 for photo in plan.category.train}
    return replace(
        planned,
        photos=site.photos,
        held_out=site.held_out,
        teaching=site.defects,
        accepted=site.accepted,
        test=[sample for sample in planned.test if sample.photo.sha256 not in used - on_both_sides],
        findings=Findings(site.suspects),
    )


def _install(site: Site, content: RecordDict, plan: Plan, home: Path) -> Evidence | None:
    """Save the site's model and its verdict. Returns the counts behind that."""
    published = protocol.read_published(content, site.method)
    model = site.install(published)
    planned = _as_it_joined(site, plan)
    assessment = Assessment(replace(plan, sites=[planned]), {site.number: model}, published.model, Scoring(site.store))
    verdict = assessment.verdict(planned)
    notes = [*plan.notes, *assessment.findings(planned).notes(), *majority_notes(plan.config, plan.schedule)]
    notes += map(str, filter(None, [model.threshold_note or model.false_alarms]))
    lines = "\n".join([*verdict_lines(planned.name, verdict), *(f"note: {note}" for note in notes)])
    write_record(home / "verdict.json", {"site": planned.name, "verdict": verdict, "notes": notes})
    write_text(home / _VERDICT, lines + "\n")
    site.for_the_line(model).save(home)
    log.info("%s", lines)
    return assessment.evidence([planned])


@app.query(protocol.FINISH)
def finish(message: Message, context: Context) -> Message:
    """The reply is empty, unless the site has chosen to send the counts behind its verdict."""
    reply = RecordDict()
    with _discreetly(context):
        home = _home(context)
        site = _site(context, terms.job_name(context.run_id))
        try:
            evidence = _install(site, message.content, _plan(context), home)
            if evidence and context.node_config.get(_SHARE_VERDICT):
                reply[protocol.CONFIG] = ConfigRecord({terms.EVIDENCE: evidence.model_dump_json()})
        except Exception as error:
            if not site.config.privacy:
                raise
            # A model can be made to fail on chosen images. So a private site ends as if it had not, now and later.
            log.error("no model was installed: %s", error)
            write_text(home / _VERDICT, f"no model was installed: {error}\n")
        site.leave()
        shutil.rmtree(home / SCRATCH)
    return Message(reply, reply_to=message)
