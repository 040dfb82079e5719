"""Run the coordinator of a federation that keeps running. docs/federation.md has the steps."""

import time
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from fedrobust.commands import add_actions, add_set_argument
from fedrobust.core.errors import require
from fedrobust.core.sockets import bound
from fedrobust.core.text import one_line, print_table, say

if TYPE_CHECKING:
    from fedrobust.service.coordinator_folder import CoordinatorFolder, Round


def _start(folder: "CoordinatorFolder", arguments: Namespace) -> None:
    """Serve the sites until Ctrl-C. The first start needs --config and --address, and makes the keys."""
    from fedrobust.config.files import overridden, parse_overrides, read_settings
    from fedrobust.config.keys import AGREED
    from fedrobust.deployment.full_terms import as_stored, in_full
    from fedrobust.service import invitation, process_folder
    from fedrobust.service.coordinator import CoordinatorProcess
    from fedrobust.service.coordinator_folder import SETUP_FILE, Setup

    old = folder.setup() if (folder.path / SETUP_FILE).exists() else None
    require(old or (arguments.config and arguments.address), f"{folder.path}: a new one needs --config and --address")
    stored = as_stored(old.settings) if old else {}
    given = read_settings(arguments.config) if arguments.config else stored
    settings = in_full(overridden(given, parse_overrides(arguments.set)))
    setup = Setup(address=arguments.address or (old.address if old else ""), settings=settings)
    invitation.config_of(settings, arguments.config or folder.path, AGREED if settings == stored else None)
    host, port = invitation.host_and_port(setup.address)
    names = list(map(invitation.site_name, arguments.invite))
    process_folder.make_private(folder.path, SETUP_FILE)
    with process_folder.running(folder.path), bound(arguments.listen or host, port) as listener:
        process = CoordinatorProcess(folder, setup)
        if old:
            process.take_over(old.settings)
        folder.set_up(setup)
        if old and invitation.shared_settings(stored) != invitation.shared_settings(settings):
            say("note: the terms have changed, so each site refuses rounds until it accepts a new invitation")
        _write_invitations(folder, [name for name in names if name not in folder.sites()])
        process.serve(listener)


def _write_invitations(folder: "CoordinatorFolder", names: list[str]) -> None:
    from fedrobust.service.invitation import Invitation
    from fedrobust.service.keys import fingerprint

    for name in names:
        path = folder.invite(name)
        print(
            f"pass {path} to {name}, in private (certificate {fingerprint(Invitation.read(path).certificate)})",
            flush=True,
        )


def _invite(folder: "CoordinatorFolder", arguments: Namespace) -> None:
    """Write an invitation that works once: for a new site, or for a member that needs new terms or a new key."""
    _write_invitations(folder, arguments.names)


def _show(record: "Round") -> None:
    say(f"version {record.number} holds {', '.join(record.holds)}")
    for name, gate in record.sent.items():
        say(f"{name}: {gate or 'has it; what its gate decided stays at the site'}")
    for name in record.offline:
        say(f"{name}: is offline{', and its last upload stands in' if name in record.holds else ''}")
    for note in record.notes:
        say(f"note: {note}")


def _round(folder: "CoordinatorFolder", _: Namespace) -> None:
    """Make the next version of the model with the sites that are connected, and wait for it."""
    from fedrobust.service.coordinator_folder import Round
    from fedrobust.service.process_folder import is_running

    folder.setup()
    require(is_running(folder.path), f"{folder.path}: its coordinator is not running; 'coordinator start' starts it")
    record = folder.ask_for_round()
    while record.state == "open" or record.continued_as:
        require(
            is_running(folder.path), f"the coordinator has stopped; round {record.number} goes on at its next start"
        )
        time.sleep(0.2)
        record = Round.read(folder.round_file(record.continued_as or record.number))
    require(record.state == "done", f"round {record.number} failed: {record.error}")
    _show(record)
    failures = "; ".join(f"{name} {why}" for name, why in record.failures.items())
    require(not failures, f"version {record.number} was made, but {failures}")


def _status(folder: "CoordinatorFolder", _: Namespace) -> None:
    """Show who is connected, and which version each was sent."""
    from fedrobust.service.coordinator_folder import Connected
    from fedrobust.service.process_folder import is_running

    address = folder.setup().address
    is_alive = is_running(folder.path)
    rounds = folder.rounds()
    path = folder.path / "connected.json"
    connected = Connected.read(path).sites if is_alive and path.exists() else []
    rows = []
    for name, site in sorted(folder.sites().items()):
        presence = "connected" if name in connected else "offline"
        state = presence if site.key else site.state
        last_sent = next((each for each in reversed(rounds) if name in each.sent), None)
        if last_sent:
            at_its_gate = one_line(last_sent.sent[name].partition(":")[0], 100) or "private"
            rows.append([name, state, str(last_sent.number), at_its_gate])
        else:
            rows.append([name, state, "-", "-"])
    title = f"the coordinator at {address} is {'' if is_alive else 'not '}running"
    print_table(title, ["site", "state", "version sent", "at its gate"], rows)
    if rounds:
        last = rounds[-1]
        if last.state != "done":
            say(f"round {last.number} {f'failed: {last.error}' if last.error else 'is open'}")
        for name, why in last.failures.items():
            say(f"in round {last.number}, {name} {why}")
    latest = folder.latest_version()
    former = latest.gone(folder.members(), latest.holds) if latest else []
    if latest and former:
        say(f"version {latest.number} still holds {', '.join(former)}; the next round makes one that does not")


def _remove(folder: "CoordinatorFolder", arguments: Namespace) -> None:
    """Refuse a site's key or invitation from now on, and delete its uploads."""
    folder.remove(arguments.name, "removed")
    say(f"{arguments.name} is removed. The next version holds nothing of it, but a line does until it takes that up")


_ACTIONS = {"start": _start, "invite": _invite, "round": _round, "status": _status, "remove": _remove}


def add_arguments(parser: ArgumentParser) -> None:
    start, invite, *_, remove = add_actions(parser, _ACTIONS, "the coordinator's")
    start.add_argument("--config", help="the terms: a YAML file, or a shipped config such as recommended")
    add_set_argument(start, '"preprocessing.size=[256, 256]"')
    start.add_argument("--address", metavar="HOST:PORT", help="where the sites reach this machine")
    start.add_argument("--listen", metavar="HOST", help="default: the host of --address")
    start.add_argument("--invite", nargs="+", default=[], metavar="NAME", help="sites to invite, unless they are known")
    invite.add_argument("names", nargs="+", metavar="NAME")
    remove.add_argument("name", metavar="NAME")


def run(arguments: Namespace) -> None:
    from fedrobust.service.coordinator_folder import CoordinatorFolder

    _ACTIONS[arguments.action](CoordinatorFolder(arguments.folder), arguments)
