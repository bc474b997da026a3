"""Event files, as TensorBoard's own reader gets them back."""

import math
import re
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

import gfjax as gf
from gfjax.runner.store.tensorboard import EventWriter


def rows_of(steps, arm="gf16", seed=0, lr=0.5):
    return [
        {"arm": arm, "seed": seed, "step": step, "train_loss": 8 / 2**step, "lr": lr}
        | {"val_loss": None if step % 2 else step / 4}
        for step in range(1, steps + 1)
    ]


def deliver(folder, rows):
    write = EventWriter(folder)
    for row in rows:
        write(row)
    write.finish([("gf16", 0), *((row["arm"], row["seed"]) for row in rows)])


def read(reader):
    tags = reader.Reload().Tags()["scalars"]
    return sorted((tag, point.step, point.value) for tag in tags for point in reader.Scalars(tag))


def points(rows):
    tags = ("train_loss", "val_loss", "lr")
    return sorted((t, row["step"], row[t]) for row in rows for t in tags if row[t] is not None)


def runs_in(folder):
    found = EventMultiplexer(purge_orphaned_data=False).AddRunsFromDirectory(str(folder))
    return {name: read(found.GetAccumulator(name)) for name in found.Runs()}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*tfevents*")}


def test_interleaved_rows_come_back_as_soon_as_they_are_given(tmp_path):
    one, other = rows_of(4), rows_of(4, seed=1, lr=0.25)
    write = EventWriter(tmp_path)
    for row in sorted(one + other, key=lambda row: row["step"]):
        write(row)
    assert runs_in(tmp_path) == {"gf16-seed0": points(one), "gf16-seed1": points(other)}


def test_a_repeat_or_a_resume_doubles_no_row(tmp_path):
    rows = rows_of(4)
    rows[0]["train_loss"] = math.nan
    for given in (rows[:2], rows[:2], rows):
        deliver(tmp_path, given)
        assert str(runs_in(tmp_path)["gf16-seed0"]) == str(points(given))


def test_a_file_that_is_torn_anywhere_is_mended(tmp_path):
    deliver(tmp_path / "whole", rows_of(2))
    ((path, content),) = files_in(tmp_path / "whole").items()
    for end in range(0, len(content), 7):
        (run := tmp_path / str(end) / path.parent.name).mkdir(parents=True)
        (run / path.name).write_bytes(content[:end])
        read(running := EventAccumulator(str(run)))
        deliver(run.parent, rows_of(3))
        assert runs_in(run.parent)[run.name] == read(running) == points(rows_of(3))


def test_no_stale_row_stays_even_in_a_reader_that_is_running(tmp_path):
    deliver(tmp_path, rows_of(6))
    read(running := EventAccumulator(str(tmp_path / "gf16-seed0")))
    for rows in (rows_of(4), rows_of(2) + rows_of(5, lr=0.25)[2:], rows_of(1, lr=2.0)):
        deliver(tmp_path, rows)
        assert runs_in(tmp_path)["gf16-seed0"] == read(running) == points(rows)
    assert len(files_in(tmp_path)) == 2


def test_a_command_that_is_interrupted_leaves_the_runs_that_it_had_not_reached(tmp_path):
    deliver(tmp_path, rows_of(4) + rows_of(4, seed=1))
    EventWriter(tmp_path)(rows_of(1)[0])
    assert runs_in(tmp_path) == {"gf16-seed0": points(rows_of(1)), "gf16-seed1": points(rows_of(4))}


def test_two_commands_that_give_one_run_at_once_double_nothing(tmp_path):
    deliver(tmp_path, rows_of(3, lr=2.0))
    first, second = EventWriter(tmp_path), EventWriter(tmp_path)
    for row in rows_of(4):
        for write in (first, second) if row["step"] % 2 else (second, first):
            write(row)
    for write in (first, second):
        write.finish([("gf16", 0)])
    assert runs_in(tmp_path) == {"gf16-seed0": points(rows_of(4))}


def test_any_arms_name_is_one_run_inside_the_folder(tmp_path):
    names = ["a/b", "a_b", "a\\b", "../up", "..", "/", "[x]", "A", "a", "é", "e\u0301", "\0", ""]
    names += ["𝔸" * 300, "𝔸" * 301, "x" * 300, "x" * 301, "tfevents", "\udc80"]  # noqa: RUF001
    deliver(tmp_path / "in", [rows_of(1, name, lr=i)[0] for i, name in enumerate(names)])
    runs = runs_in(tmp_path / "in")
    assert sorted(runs.values()) == [points(rows_of(1, lr=i)) for i in range(len(names))]
    assert len({name.casefold() for name in runs}) == len(names)
    assert {path.parent.parent for path in files_in(tmp_path)} == {tmp_path / "in"}


def test_only_our_files_of_runs_that_the_config_lost_are_removed(tmp_path):
    deliver(tmp_path, [*rows_of(1), *rows_of(1, "shard"), *rows_of(1, "old"), *rows_of(1, "gone")])
    theirs = [tmp_path / f"{arm}-seed0/events.out.tfevents.1.host" for arm in ("old", "gf16")]
    for path in (*theirs, tmp_path / "notes"):
        path.write_text("theirs")
    write = EventWriter(tmp_path)
    write(rows_of(1, lr=2.0)[0])
    write.finish([("gf16", 0), ("shard", 0)])
    ours = {path.parent.name for path in files_in(tmp_path) if path not in theirs}
    assert ours == {"gf16-seed0", "shard-seed0"} and not (tmp_path / "gone-seed0").exists()
    assert {path.read_text() for path in (*theirs, tmp_path / "notes")} == {"theirs"}


def test_experiments_whose_folders_have_one_name_keep_their_own_runs(tmp_path):
    logs = tmp_path / "logs"
    for parent, arm in [("a", "one"), ("b", "two"), ("a", "three"), ("b", "two")]:
        write = EventWriter.of(logs, tmp_path / parent / "out")
        write(rows_of(1, arm)[0])
        write.finish([(arm, 0)])
    first, second = sorted(runs_in(logs))
    assert first == "out/three-seed0" and re.fullmatch(r"out~\w+/two-seed0", second)


def test_event_files_whose_experiment_is_unknown_are_left_alone(tmp_path):
    deliver(tmp_path / "logs/out", rows_of(3))
    write = EventWriter.of(tmp_path / "logs", tmp_path / "out")
    write(rows_of(1, lr=2.0)[0])
    write.finish([("gf16", 0)])
    runs = runs_in(tmp_path / "logs")
    assert runs.pop("out/gf16-seed0") == points(rows_of(3))
    assert list(runs.values()) == [points(rows_of(1, lr=2.0))]


def test_a_folder_that_cannot_be_written_or_a_missing_extra_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(gf.GfjaxError, match="choose another folder"):
        EventWriter(tmp_path / "file" / "events")
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(gf.GfjaxError, match="its `tensorboard` extra"):
        EventWriter(tmp_path)
