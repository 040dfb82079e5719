"""A command deletes or moves only what it made itself, and what it has published survives a power cut."""

import os
from pathlib import Path

from fedrobust.cli import main
from fedrobust.core.folder import claim, publish


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_a_users_hidden_folders_stay_as_they_are(plant_run, tmp_path):
    theirs = {f"{folder}/notes.txt" for folder in (".partial", ".incoming", ".staged", ".incoming/.stale", ".git")}
    write(tmp_path, *theirs)
    flags = [f"--model={plant_run}/out/default/sites/a", f"--output_dir={tmp_path}", "--overwrite"]
    main(["predict", *flags, f"{plant_run}/plants/a/NG"])
    main(["export", *flags])
    assert all((tmp_path / name).read_text() == name for name in theirs) and not (tmp_path / "notes.txt").exists()


def test_replacing_a_folder_of_results_keeps_what_the_user_put_there(tmp_path):
    def publish_overlays(*names):
        with claim(tmp_path) as scratch:
            write(scratch / "staged/overlays", *names)
            publish(scratch / "staged", tmp_path, ["overlays"])

    publish_overlays("old.png", "deep/old.png", "both.png")
    write(tmp_path / "overlays", "mine.txt")
    publish_overlays("both.png", "new.png")
    assert files(tmp_path / "overlays") == {"both.png", "new.png", "mine.txt"}
    assert not (tmp_path / "overlays/deep").exists()


def test_every_file_of_a_model_is_on_the_disk_before_it_takes_its_place(line_model, tmp_path, monkeypatch):
    flushed, unflushed, fsync, replace = set(), [], os.fsync, Path.replace

    def noting(descriptor):
        flushed.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def checking(source, target):
        if Path(target).parent == tmp_path / "line" and source.stat().st_ino not in flushed:
            unflushed.append(source)
        return replace(source, target)

    monkeypatch.setattr(os, "fsync", noting)
    monkeypatch.setattr(Path, "replace", checking)
    main(["export", f"--model={line_model}", f"--output_dir={tmp_path}/line"])
    published = [tmp_path / "line", *(tmp_path / "line").glob("[!.]*")]
    assert len(published) == 5 and not unflushed and {path.stat().st_ino for path in published} <= flushed
