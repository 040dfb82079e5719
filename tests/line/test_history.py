"""Looking back through a record, and marks that can be undone."""

import hashlib
import os
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from helpers import FIXTURES, recorded, table

from fedrobust import FedRobustError
from fedrobust.cli import main
from fedrobust.line.history import History, Search
from fedrobust.line.marks import mark_part, read_marks
from fedrobust.line.record import Decision, KeptImage, MarkConflict, Marking, Record, timestamp

START = datetime(2027, 1, 4, tzinfo=UTC)
SOURCES = ["a/b", ":smile:", "[x](y)", "<b>", "100%", "a_b", "a\\b", "=1+1", "plain"]


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A folder with 600 decisions over ten hours, and those decisions."""
    folder, rng = tmp_path_factory.mktemp("record"), np.random.default_rng(0)
    decisions = [
        Decision(
            time=timestamp(START + timedelta(minutes=minute)),
            source=str(rng.choice(SOURCES)),
            sha256=f"{minute:064}",
            decision=str(rng.choice(["good", "defective", "error"])),
            model=str(rng.choice(["aaa1", "bbb2"])),
            product=str(rng.choice(["bolt", "nut"])),
            kind=str(rng.choice(["rust", "dent", "dent"])),
            place=int(rng.integers(3)),
        )
        for minute in range(600)
    ]
    with closing(Record(folder, create=True)) as record:
        record._db.execute("PRAGMA synchronous = OFF")
        for decision in decisions:
            record.add(decision, None, 0)
    return folder, decisions


@pytest.mark.parametrize("source", [*SOURCES, "%", "_", "PLAIN", ""])
def test_a_search_finds_what_a_plain_filter_does(filled, source):
    folder, decisions = filled
    search = Search(source, START + timedelta(minutes=20), START + timedelta(minutes=580), "defective", "a", "bolt")
    expected = [
        number
        for number, each in enumerate(decisions, 1)
        if source.lower() in each.source and 20 < number <= 580
        if (each.decision, each.model, each.product) == ("defective", "aaa1", "bolt")
    ]
    with closing(History(folder)) as history:
        assert [row[0] for row in history.export(search)] == expected and expected
        assert [row["id"] for row in history.newest(search, 3, before=expected[-1])] == expected[-2:-5:-1]


def test_the_charts_count_every_decision_once(filled):
    folder, decisions = filled
    with closing(History(folder)) as history:
        periods = history.rates(Search(product="nut"))
        kinds, places = history.defects(Search(product="nut"))
    for period in periods:
        end = timestamp(datetime.fromisoformat(period["start"]) + timedelta(minutes=period["minutes"]))
        within = [each.decision for each in decisions if each.product == "nut" and period["start"] <= each.time < end]
        assert (period["parts"], period["rejected"]) == (len(within), within.count("defective"))
    assert sum(period["parts"] for period in periods) == sum(each.product == "nut" for each in decisions)
    rejects = [each for each in decisions if (each.product, each.decision) == ("nut", "defective")]
    assert list(kinds.items()) == [(kind, sum(each.kind == kind for each in rejects)) for kind in ("dent", "rust")]
    assert places[:3] == [sum(each.place == place for each in rejects) for place in range(3)]


@pytest.mark.parametrize("fixture", ["line_record", "line_record_2"])
def test_a_record_that_cannot_be_written_is_searched_and_left_as_it_is(fixture, tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "archive")
    before = {path.name: path.read_bytes() for path in folder.glob("*.*")}
    monkeypatch.setattr(os, "access", lambda *_: False)  # permissions do not hold for root
    main(["decisions", "--output_dir", str(folder), "--csv", str(tmp_path / "found.csv"), "--decision", "defective"])
    assert [row["id"] for row in table(tmp_path / "found.csv")] == ["2"]
    assert {path.name: path.read_bytes() for path in folder.glob("*.*")} == before


def test_a_record_of_format_1_opens_whole_with_its_marks(tmp_path):
    folder = shutil.copytree(FIXTURES / "line_record", tmp_path / "line")
    before = [dict(row) for row in recorded(folder)]
    with closing(Record(folder)) as record:
        assert [{name: row[name] for name in before[0]} for row in recorded(folder)] == before
        assert [mark.decision for mark in read_marks(record)] == [row["id"] for row in before if row["label"]] == [1]
    with closing(sqlite3.connect(folder / "decisions.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)


def test_a_record_of_format_2_keeps_its_boxes_marks_and_alarms(tmp_path):
    with closing(History(shutil.copytree(FIXTURES / "line_record_2", tmp_path / "line"))) as history:
        (row,) = history.newest(Search(decision="defective"), 5)
        assert (row["product"], row["label_kind"], row["marked_by"]) == ("plate", "stain", "inspector 1")
        assert '"left"' in row["boxes"] and history.alarms(5)[0]["cause"] == "stopped"


@pytest.fixture
def record(tmp_path):
    """With one rejected part of each of two products, whose images are kept."""
    with closing(Record(tmp_path, create=True)) as record:
        for product in ("bolt", "nut"):
            sha256 = hashlib.sha256(product.encode()).hexdigest()
            decision = Decision(time=timestamp(START), source="", sha256=sha256, decision="defective", product=product)
            record.add(decision, KeptImage(product.encode(), ".png"), 100)
        yield record


def test_marks_are_undone_in_turn_and_a_conflict_changes_nothing(record):
    def state():
        row = record.get(1)
        return row["label"], row["label_kind"], row["marked_by"], record._bytes_kept()

    mark_part(record, 1, Marking("defective", " Rust ", "first"), last_seen=0)
    with pytest.raises(MarkConflict):
        mark_part(record, 1, Marking("good", who="second"), last_seen=0)
    assert state() == ("defective", "rust", "first", 3)
    mark_part(record, 1, Marking("good", "ignored", "second"), last_seen=record.get(1)["mark"])
    assert state() == ("good", None, "second", 3)
    for expected in (("defective", "rust", "first", 3), (None, None, None, 7)):
        record.undo_mark(1, record.get(1)["mark"], "second")
        assert state() == expected
    with pytest.raises(FedRobustError, match="no mark to undo"):
        record.undo_mark(1, record.get(1)["mark"], "second")


def test_a_model_learns_only_its_own_products_marks_which_then_cannot_vanish(record):
    mark_part(record, 1, Marking("defective", "rust"))
    mark_part(record, 2, Marking("good"))
    with pytest.raises(FedRobustError, match="name one with --product"):
        read_marks(record)
    assert [(mark.decision, mark.kind) for mark in read_marks(record, product="bolt")] == [(1, "rust")]
    with pytest.raises(FedRobustError, match="may have learned from this mark"):
        record.undo_mark(1, record.get(1)["mark"], "first")
    record.undo_mark(2, record.get(2)["mark"], "first")
