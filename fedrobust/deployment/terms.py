"""What the server and every site must agree on, and the Flower app that carries it."""

import json
import shlex
from pathlib import Path

import yaml

from fedrobust.compat import offline
from fedrobust.config.files import Settings
from fedrobust.config.keys import AGREED, Config
from fedrobust.core import __version__
from fedrobust.core.errors import require
from fedrobust.core.files import parse_yaml, write_text
from fedrobust.core.hashing import digest
from fedrobust.core.schema import validate
from fedrobust.deployment.full_terms import EACH_SITES_OWN, as_stored, in_full
from fedrobust.features.spec import FeatureSpec
from fedrobust.planning.combinations import check_method
from fedrobust.planning.plan import Schedule
from fedrobust.planning.privacy import check_secure_sum

CONFIG = "config"
TERMS = "terms"
EVIDENCE = "evidence"
_PROJECT = """[project]
name = "fedrobust-app"
version = "{version}"
description = "A fedrobust federation"
license = "Apache-2.0"
dependencies = []

[tool.flwr.app]
publisher = "fedrobust"

[tool.flwr.app.components]
serverapp = "fedrobust.deployment.server:app"
clientapp = "fedrobust.deployment.node:app"

[tool.flwr.app.config]
config = {config}
"""


def is_each_sites_own(dotted: str) -> bool:
    section, _, key = dotted.partition(".")
    keys = EACH_SITES_OWN.get(section, set())
    return key in keys if isinstance(keys, set) else True


def schedule_of(config: Config) -> Schedule:
    """The schedule of a deployment. Refuses a config that cannot be deployed."""
    require(config.attack.type == "none", "attack.type: attackers know other sites' images, so they are only simulated")
    require(
        config.preprocessing.size, "preprocessing.size: must be given, as no one sees all sites' images to choose it"
    )
    require(len(config.data.categories) <= 1, "data.categories: a deployment makes the model of one category")
    require(
        not config.privacy or config.privacy.unit != "patch",
        "differential_privacy.unit: 'patch' is a baseline with no lasting ledger, so it is only simulated",
    )
    check_method(config)
    check_secure_sum(config)
    return Schedule.of(config, list(range(config.federated.num_clients)))


def terms(config: Config, spec: FeatureSpec) -> str:
    return digest(__version__, config.model_dump_json(exclude=EACH_SITES_OWN), spec)


def job_name(run_id: int) -> str:
    return f"run_{run_id}"


def read_app_settings(text: object) -> Settings:
    settings = parse_yaml(str(text), "the app's config")
    require(isinstance(settings, dict), "the app's config: must hold keys and values")
    return as_stored(settings)


def read_config(text: object) -> Config:
    return validate(Config, read_app_settings(text), "the app's config", AGREED)


def write_app(config: Config, folder: Path) -> None:
    settings = yaml.safe_dump(in_full(config.model_dump(mode="json", exclude_unset=True)), allow_unicode=True)
    write_text(folder / "config.yaml", settings)
    variables = offline.VARIABLES | {"RAY_ADDRESS": "local"}  # or Flower's simulation joins any cluster that it finds
    write_text(folder / "offline.sh", "".join(f"export {k}={shlex.quote(v)}\n" for k, v in variables.items()))
    write_text(
        folder / "pyproject.toml", _PROJECT.format(version=__version__, config=json.dumps(settings, ensure_ascii=False))
    )
