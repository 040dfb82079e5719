"""What a coordinator offers a site: where it is, how to know it, and the terms."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from fedrobust.config.files import Settings, overridden
from fedrobust.config.keys import AGREED, Config
from fedrobust.core.errors import require
from fedrobust.core.hashing import digest
from fedrobust.core.schema import validate
from fedrobust.core.stored import Stored
from fedrobust.deployment import terms
from fedrobust.deployment.discretion import default_ledger
from fedrobust.deployment.full_terms import as_stored, present_defaults
from fedrobust.features.spec import FeatureSpec
from fedrobust.planning.privacy import with_lasting_ledger
from fedrobust.service.keys import fingerprint

_LEDGER = "differential_privacy.ledger_dir"
# They name files and devices, or protect the site, so no invitation may set them.
_LOCAL = (
    *("data.root", "data.manifest", "data.ignore_masks", "data.confirmed_good", "model.weights", "model.use_faiss"),
    *("data.templates", "data.mm_per_pixel", "data.mm_per_pixel_by_site"),
    *("data.smallest_defect_px", "data.smallest_defect_mm"),
    *(_LEDGER, "differential_privacy.reply_seconds"),
)
_LOCAL_SECTIONS = ("training", "output", "fairness", "attack")
_CAN_NAME_CODE = ("aggregation.strategy", "model.backbone")  # after a colon
_ADDRESS = re.compile(r"(?:\[([\da-fA-F:]+)\]|([A-Za-z\d.-]{1,253})):(\d{1,5})")


def site_name(name: str) -> str:
    require(
        re.fullmatch(r"\w[\w .-]{0,59}", name) and name == name.strip(),
        f"{name!r:.80} cannot name a site: use up to 60 letters, digits, spaces, dots and dashes",
    )
    return name


def host_and_port(address: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address)
    require(found and 0 < int(found[3]) < 2**16, f"the address {address!r:.80} must be HOST:PORT, as sites reach it")
    assert found
    require(found[1] != "::" and found[2] != "0.0.0.0", f"no site can reach {address}; pass that host as --listen")
    return found[1] or found[2], int(found[3])


def shared_settings(settings: Settings) -> Settings:
    """The terms that a config makes."""

    def shared(name: str, section: Any) -> Any:
        return (
            {k: v for k, v in section.items() if f"{name}.{k}" not in _LOCAL} if isinstance(section, dict) else section
        )

    return {name: shared(name, section) for name, section in settings.items() if name not in _LOCAL_SECTIONS}


def config_of(settings: Settings, source: object, context: str | None = AGREED) -> Config:
    """The config that these terms make. Refuses what cannot be deployed."""
    ledger = default_ledger(validate(Config, {"data": settings.get("data")}, source))
    privacy = settings.get("differential_privacy")
    if isinstance(privacy, dict) and not privacy.get("ledger_dir"):
        settings = overridden(settings, {_LEDGER: ledger})
    config = validate(Config, settings, source, context)
    require(config.federated.sample_share == 1, "federated.sample_share: every connected site takes part in a round")
    terms.schedule_of(config)
    return with_lasting_ledger(config, ledger)


def terms_digest(settings: Settings, spec: FeatureSpec) -> str:
    return digest(json.dumps(shared_settings(settings), sort_keys=True), spec)


def approved_app(settings: Settings, config: Config, spec: FeatureSpec) -> str:
    """What a run must name in place of an app's hash: this version of fedrobust, these terms and these weights."""
    return digest(terms.terms(config, spec), terms_digest(settings, spec))


def _by_dotted_key(settings: Settings) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, section in settings.items():
        flat |= (
            {f"{name}.{key}": value for key, value in section.items()} if isinstance(section, dict) else {name: section}
        )
    return flat


def _checked(check: Any) -> AfterValidator:
    return AfterValidator(lambda text: check(text) and text)


class Invitation(Stored):
    site: Annotated[str, _checked(site_name)]
    address: Annotated[str, _checked(host_and_port)]
    certificate: Annotated[str, _checked(fingerprint)]
    token: str = Field(pattern=r"^[\w-]{16,200}$")
    settings: Annotated[Settings, AfterValidator(shared_settings), AfterValidator(as_stored)]

    def config(self, own: Mapping[str, Any]) -> Config:
        """The terms with the site's own keys, which may not touch what the others rely on."""
        offered = _by_dotted_key(self.settings)
        for key, value in offered.items():
            require(
                key not in _CAN_NAME_CODE or ":" not in str(value) or own.get(key) == value,
                f"the invitation's {key} is {value!r:.100}, which is not part of fedrobust; --set can allow it",
            )
        for key, value in own.items():
            require(
                terms.is_each_sites_own(key) or offered.get(key) == value,
                f"--set {key}: is one of the terms, which only the coordinator sets",
            )
        if not config_of(self.settings, "the invitation's terms").privacy:  # any key of privacy would turn it on
            own = {key: value for key, value in own.items() if not key.startswith("differential_privacy")}
        return config_of(overridden(self.settings, own), "the invitation's terms")

    def in_words(self, config: Config) -> Iterator[str]:
        yield f"{self.site} is invited to {self.address} (certificate {fingerprint(self.certificate)})."
        privacy = config.privacy
        if privacy:
            yield (
                f"Only sums with {privacy.noise} noise leave. A round spends epsilon {privacy.epsilon:g} and delta "
                f"{privacy.delta:g} on each {privacy.unit}, and all rounds at most {privacy.lifetime_epsilon:g}."
            )
            if privacy.noise == "shared":
                yield "That holds only if the coordinator follows the secure sum, and invents no sites."
        else:
            leaving = config.method.what_leaves
            if config.method.shares_scores:
                leaving.append("its numbers of images and of suspects, the scores of held-out good ones")
            yield "No image leaves, but there is no privacy guarantee."
            yield f"These leave: {', '.join(leaving)}, and its gate's counts."
        yield "The invitation fixes every setting. These differ from the defaults:"
        defaults = _by_dotted_key(present_defaults())
        for key, value in _by_dotted_key(self.settings).items():
            if key not in defaults or value != defaults[key]:
                yield f"  {key}: " + json.dumps(value, ensure_ascii=False).replace('"', "")
