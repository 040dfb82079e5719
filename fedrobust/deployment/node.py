"""A site of a deployment. Its images, its own bank and its verdict stay in its own folders.

Each message is handled by a new process, so all that must last is kept in the site's output folder.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from flwr.app import Context, Message, RecordDict

from fedrobust import protocol
from fedrobust.clients.app import client_app
from fedrobust.clients.private import is_ordinary
from fedrobust.config import Config
from fedrobust.config_files import overridden, read_settings
from fedrobust.data.layout import Category
from fedrobust.deployment import terms
from fedrobust.detector import MODEL_FILE
from fedrobust.errors import FedRobustError, require, unknown
from fedrobust.features.cache import ArrayCache
from fedrobust.files import parse_yaml, write_text
from fedrobust.hashing import digest
from fedrobust.progress import log, show_progress
from fedrobust.run.assess import Assessment
from fedrobust.run.cautions import majority_notes
from fedrobust.run.federate import Outcome, make_sites
from fedrobust.run.outputs import site_model, write_record
from fedrobust.run.plan import Plan, make_plan
from fedrobust.run.privacy import check_lifetime
from fedrobust.run.scoring import Scoring
from fedrobust.run.sources import load_categories
from fedrobust.run.table import verdict_lines
from fedrobust.schema import validate
from fedrobust.threshold import Threshold

_PATHS = {"data_root": "data.root", "manifest": "data.manifest", "weights": "model.weights", "output_dir": "output.dir"}
_PARTIAL = ".partial"
_KEYS = (protocol.SITE, "num-partitions", terms.CONFIG, *_PATHS)


def _is_real(context: Context) -> bool:
    """Otherwise the node is one of Flower's simulated ones, and takes its share of the config's data."""
    return "num-partitions" not in context.node_config or bool(context.node_config.keys() & {*_PATHS, terms.CONFIG})


def _config(context: Context) -> Config:
    """The site's own file if it names one, so that its privacy is its own choice; or else the app's."""
    node = context.node_config
    for key in node:
        require(key in _KEYS, f"--node-config: {unknown('key', key, _KEYS)}")
    if terms.CONFIG in node:
        settings = read_settings(str(node[terms.CONFIG]))
    else:
        settings = parse_yaml(str(context.run_config[terms.CONFIG]), "the app's config")
    paths: dict[str, object] = {dotted: node[key] for key, dotted in _PATHS.items() if key in node}
    if _is_real(context):
        require(
            "output_dir" in node and node.keys() & {"data_root", "manifest"},
            "--node-config: needs output_dir, and data_root or manifest",
        )
        paths = {"data.root": None, "data.manifest": None} | paths
    config = validate(Config, overridden(settings, paths), "--node-config")
    if not (_is_real(context) and (privacy := config.privacy)):
        return config
    # The server can start any number of runs, so a real site always has a lasting ledger, by default for one run.
    lasting = {
        "ledger_dir": privacy.ledger_dir or config.output.dir.absolute() / "ledger",
        "lifetime_epsilon": privacy.lifetime_epsilon or privacy.epsilon,
    }
    return config.model_copy(update={"differential_privacy": privacy.model_copy(update=lasting)})


def _home(context: Context) -> Path:
    out = _config(context).output.dir.absolute()
    return out if _is_real(context) else out / "sites" / str(context.node_config[protocol.SITE])


def _scratch(context: Context) -> Path:
    """Named after the site's settings as they are now, so that no message can reach a job made under earlier ones."""
    return _home(context) / _PARTIAL / digest(_config(context).model_dump_json())[:16]


def _plan(context: Context) -> Plan:
    config, number = _config(context), int(context.node_config[protocol.SITE])
    terms.schedule_of(config)
    category, *others = load_categories(config, _scratch(context))
    require(not others, "data.categories: the site has several categories, and a deployment takes one")
    if not _is_real(context):
        plan = make_plan(config, category)
        return replace(plan, sites=[site for site in plan.sites if site.number == number])
    require(len(category.sites) <= 1, "the node's data must be that of one site")
    return make_plan(config, category if category.sites else Category.of_sites(category.name, [category]), number)


@contextmanager
def _kept_at_the_site() -> Iterator[None]:
    """An error can name an image or count them, so only the site's own log has it."""
    show_progress()
    try:
        yield
        return
    except (FedRobustError, OSError) as error:
        log.error("%s", error)
    except Exception:
        log.exception("the site failed")
    raise FedRobustError("failed; the cause is in that site's own log")


app = client_app(_scratch)


@app.query(terms.PREPARE)
def prepare(message: Message, context: Context) -> Message:
    with _kept_at_the_site():
        home, scratch = _home(context), _scratch(context)
        require(not (home / MODEL_FILE).exists(), f"{home}: already holds a model; choose another output_dir")
        plan = _plan(context)
        check_lifetime(plan)
        for note in plan.notes:
            log.warning("%s", note)
        store = plan.open_store(ArrayCache(scratch / "cache"))
        if agreed := terms.terms(plan.config, store.spec) == message.content[protocol.CONFIG][terms.TERMS]:
            make_sites(plan, store, terms.job_name(context.run_id))[0].save(scratch)
    require(agreed, "its config, its backbone's weights or its version of fedrobust differ from the server's")
    return Message(RecordDict(), reply_to=message)


@app.query(terms.FINISH)
def finish(message: Message, context: Context) -> Message:
    """The reply is empty: what the site finds out is its own."""
    with _kept_at_the_site():
        home, scratch, sent = _home(context), _scratch(context), message.content.config_records[protocol.CONFIG]
        require((scratch / terms.job_name(context.run_id)).is_dir(), "this site took no part in that run")
        pooled, own = (
            Threshold(float(str(sent[key]))) if key in sent else None for key in (terms.THRESHOLD, terms.OWN_THRESHOLD)
        )
        plan, bank = _plan(context), protocol.unpack_bank(message.content.array_records[protocol.ARRAYS])
        require(is_ordinary(bank) or not plan.config.privacy, "the server sent a model on which some images could fail")
        scoring = Scoring(plan.open_store(ArrayCache(scratch / "cache")))
        assessment = Assessment(plan, Outcome(bank, pooled or Threshold(None), {}, {}, own), scoring, plan.sites)
        (site,), notes = plan.sites, [*plan.notes, *majority_notes(plan.config, plan.schedule)]
        verdict, model = assessment.verdict(site), site_model(assessment, site)
        notes += filter(None, [model.threshold_note])
        lines = "\n".join([*verdict_lines(site.name, verdict), *(f"note: {note}" for note in notes)])
        write_record(home / "verdict.json", {"site": site.name, "verdict": verdict, "notes": notes})
        write_text(home / "verdict.txt", lines + "\n")
        model.save(home)
        shutil.rmtree(home / _PARTIAL)
        log.info("%s", lines)
    return Message(RecordDict(), reply_to=message)
