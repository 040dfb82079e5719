"""Run a plant's side of a federation that keeps running. docs/federation.md has the steps."""

from argparse import ArgumentParser, Namespace
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrobust.commands import add_actions, add_set_argument, user_path
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.text import say

if TYPE_CHECKING:
    from fedrobust.service.site_folder import Membership, SiteFolder

_PATHS = ("data.root", "data.manifest", "model.weights", "differential_privacy.ledger_dir")


def _own_keys(arguments: Namespace, before: dict[str, Any]) -> dict[str, Any]:
    from fedrobust.config.files import parse_overrides, with_flags

    given = with_flags(parse_overrides(arguments.set), None, arguments.data_root, None)
    given |= {key: str(user_path(str(given[key])).absolute()) for key in _PATHS if given.get(key)}
    sources = {"data.root", "data.manifest"}
    own = {key: value for key, value in before.items() if key not in sources or not sources & given.keys()} | given
    require(sources & own.keys(), "give the site's images as --data_root, or as --set data.manifest=FILE")
    return own


def _membership(folder: "SiteFolder", arguments: Namespace) -> tuple["Membership", bool]:
    """The membership as the arguments would have it, and whether its invitation is one that was accepted before."""
    from fedrobust.service.invitation import Invitation
    from fedrobust.service.site_folder import MEMBERSHIP_FILE, Membership

    old = folder.membership() if (folder.path / MEMBERSHIP_FILE).exists() or not arguments.invitation else None
    used_up = old and old.joined and arguments.invitation and not arguments.invitation.exists()
    invitation = (
        old.invitation if old and (used_up or not arguments.invitation) else Invitation.read(arguments.invitation)
    )
    changes = {
        "own": _own_keys(arguments, old.own if old else {}),
        "record": arguments.record.absolute() if arguments.record else old and old.record,
    }
    if old and old.invitation == invitation:
        require(not old.left, f"{folder.path}: this site has left, and needs a new invitation")
        return old.model_copy(update=changes), True
    if old and old.joined:
        require(
            (old.invitation.certificate, old.invitation.site) == (invitation.certificate, invitation.site),
            f"{arguments.invitation}: is not for {old.invitation.site} in this federation; give a new folder",
        )
    return Membership.model_validate({"invitation": invitation} | changes), False


def _preview(folder: "SiteFolder", membership: "Membership") -> None:
    from fedrobust.service.preview import next_round
    from fedrobust.service.site_rounds import SiteRounds

    for line in next_round(SiteRounds(folder, membership, "")):
        say(line)


def _start(folder: "SiteFolder", arguments: Namespace) -> None:
    """Join with an invitation, and answer the coordinator until Ctrl-C. Later starts need only the folder."""
    from fedrobust.compat.supernode import Refused
    from fedrobust.service import process_folder
    from fedrobust.service.site import SiteProcess
    from fedrobust.service.site_folder import MEMBERSHIP_FILE

    membership, accepted = _membership(folder, arguments)
    config = membership.config
    process_folder.make_private(folder.path, MEMBERSHIP_FILE)
    with process_folder.running(folder.path):
        if not accepted:
            say("\n".join(membership.invitation.in_words(config)))
            if not arguments.accept:
                _preview(folder, membership)
                raise FedRobustError("nothing was sent. To agree to these terms, give the same command with --accept")
        process = SiteProcess(folder, membership)
        old = folder.membership() if (folder.path / MEMBERSHIP_FILE).exists() else None
        if config.privacy:
            process.rounds.warm_up()
        elif not membership.joined:
            process.rounds.plan(0, config.federated.num_clients)  # names a bad file before the invitation is used up
        if not (old and old.joined and not accepted):  # a member's terms stand until the new invitation has worked
            folder.save(membership)
        if not membership.joined:
            process.join()
        if not (old and accepted and membership.own == old.own):
            process.rounds.abandon_round()
        try:
            process.serve()
        except Refused:
            if not folder.membership().left:
                raise
            say("this site has left the federation")


def _status(folder: "SiteFolder", _: Namespace) -> None:
    """Show the versions that the site was sent, what its gate decided, and which one is on the line."""
    from fedrobust.service.process_folder import is_running

    membership = folder.membership()
    state = "has left" if membership.left else "is a member of" if membership.joined else "has not yet joined"
    running = "running" if is_running(folder.path) else "not running"
    say(f"{membership.invitation.site} {state} the federation at {membership.invitation.address}, and is {running}")
    if membership.missing_record:
        say(f"note: {membership.missing_record}")
    for version in folder.versions():
        if version.number:
            say(f"version {version.number}, {version.time:%Y-%m-%d %H:%M} UTC, {version.outcome}")
    _say_what_is_on_the_line(folder)


def _say_what_is_on_the_line(folder: "SiteFolder") -> None:
    model = folder.model.current()
    version = folder.on_the_line()
    if not model:
        say("it has no model yet")
        return
    if version:
        held = ", ".join(version.holds) if version.number else "this site alone"
        say(f"on the line is version {version.number} (model {model}), which holds {held}: {folder.model.path}")
    else:
        say(f"on the line is a model that was changed here: {folder.model.path}")
    inputs = folder.model.present_inputs()
    if inputs.label_photos:
        say(f"it has learned from {len(inputs.label_photos)} images that were marked or added here")
    if inputs.aim:
        say(f"its operating point is {inputs.aim}, which 'calibrate' chose and every version keeps")
    history = folder.model.history()
    if history.rolled_back_labels:
        say(history.labels_held_back)
    if history.is_pinned:
        say("it is pinned, so new versions wait for 'site take' or 'site unpin'")


def _sent(folder: "SiteFolder", arguments: Namespace) -> None:
    """Print every message that the site has sent, or with --next what the next round would send."""
    from fedrobust.service import message_record
    from fedrobust.service.site_folder import SENT_FILE

    membership = folder.membership()
    if arguments.next:
        _preview(folder, membership)
        return
    for entry in message_record.entries(folder.path / SENT_FILE):
        say("\n".join(entry.in_words()))
    say("Besides these, it asks for work and says that it is alive, which carries only its key and the time.")


def _rollback(folder: "SiteFolder", arguments: Namespace) -> None:
    """Put back the model that was on the line before this one. No round brings the same version back."""
    from fedrobust.core.folder import was_cut_off

    with _changing_the_model(folder) as scratch:
        if not was_cut_off(folder.model.path):
            folder.model.roll_back(scratch)
    _status(folder, arguments)


def _pin(folder: "SiteFolder", arguments: Namespace) -> None:
    """Keep the model that is on the line. The site still teaches the others, and new versions wait."""
    with _changing_the_model(folder) as scratch:
        folder.model.set_pin(scratch, True)
    _status(folder, arguments)


def _unpin(folder: "SiteFolder", arguments: Namespace) -> None:
    """Let rounds replace the model again."""
    with _changing_the_model(folder) as scratch:
        folder.model.set_pin(scratch, False)
    _status(folder, arguments)


def _changing_the_model(folder: "SiteFolder") -> AbstractContextManager[Path]:
    folder.membership()
    require(folder.model.current(), f"{folder.path}: has no model yet")
    return folder.model.changing()


def _take(folder: "SiteFolder", arguments: Namespace) -> None:
    """Put the latest version on the line, though the gate refused it or a choice of the plant holds it back."""
    from fedrobust.detector.loading import load_model
    from fedrobust.plant.inputs import Inputs
    from fedrobust.service.site_rounds import SiteRounds

    rounds = SiteRounds(folder, folder.membership(), "")
    kept = [version for version in folder.versions() if folder.offer_of(version.number).is_dir()]
    if kept:
        require(kept[-1] != folder.on_the_line(), f"{folder.path}: the latest version is on the line already")
        rounds.take(kept[-1], overrule=True)
    else:  # version 0.2 kept only the model that was refused
        require(folder.refused.is_dir(), f"{folder.path}: its gate did not refuse the latest version")
        with folder.model.changing() as scratch:
            model = folder.model.install(scratch, load_model(folder.refused), Inputs(), "round")
        refused = next(version for version in reversed(folder.versions()) if version.gate)
        folder.note(refused.model_copy(update={"model": model}))
    _status(folder, arguments)


def _leave(folder: "SiteFolder", _: Namespace) -> None:
    """Leave the federation. The coordinator deletes the site's uploads, and the line keeps its model."""
    from fedrobust.service.site import SiteProcess

    membership = folder.membership()
    if not membership.left:
        SiteProcess(folder, membership).leave()
    say("this site has left. The next version holds nothing of it, but another line does until it takes that up")


_ACTIONS = {
    "start": _start,
    "status": _status,
    "sent": _sent,
    "rollback": _rollback,
    "pin": _pin,
    "unpin": _unpin,
    "take": _take,
    "leave": _leave,
}


def add_arguments(parser: ArgumentParser) -> None:
    start, _, sent, *_ = add_actions(parser, _ACTIONS, "the site's")
    start.add_argument("--invitation", type=user_path, help="the file that the coordinator's operator passed on")
    start.add_argument("--accept", action="store_true", help="agree to its terms; without this they are only shown")
    start.add_argument("--data_root", help="the site's images, in folders such as OK and NG")
    start.add_argument("--record", type=user_path, help="the folder of the line's record, whose marks then teach")
    add_set_argument(start, "model.weights=FILE; only keys that are not among the terms")
    sent.add_argument("--next", action="store_true", help="send nothing, and show what the next round would send")


def run(arguments: Namespace) -> None:
    from fedrobust.service.site_folder import SiteFolder

    _ACTIONS[arguments.action](SiteFolder(Path(arguments.folder).absolute()), arguments)
