"""`pydist versions`, and what `pydist follow` refuses before it calls any server."""

import json

import pytest

from pydist.cli.command import main
from tests.checkpoint.publishing.versions import publish, steps

VERSIONS = steps(4)


def listed(capsys, place, *flags):
    assert main(["versions", str(place), *flags]) == 0
    text = capsys.readouterr().out
    return json.loads(text) if "--json" in flags else [line.split() for line in text.splitlines()]


def test_each_version_is_listed_with_its_time_size_and_kind(place, capsys):
    reports = publish(place, VERSIONS, 10, anchor_every=3)
    rows = listed(capsys, place, "--json")
    assert [row["version"] for row in rows] == [10, 11, 12, 13]
    assert [row["kind"] for row in rows] == ["anchor", "patch", "patch", "anchor"]
    assert sorted(rows, key=lambda row: row["time"]) == rows
    assert rows[0]["nbytes"] == sum(tensor.nbytes for tensor in VERSIONS[0].values())
    assert 0 < rows[1]["nbytes"] < reports[1].nbytes

    header, *table = listed(capsys, place)
    assert header == ["version", "time", "size", "kind"]
    assert [(row[0], row[-1]) for row in table] == [(str(x["version"]), x["kind"]) for x in rows]


def test_damaged_and_dropped_versions_are_told_apart(tmp_path, capsys):
    publish(tmp_path, VERSIONS)
    publish(tmp_path, VERSIONS[:1], 2, resume_from=2)
    (tmp_path / "manifests/00000001.json").write_text("{")
    rows = listed(capsys, tmp_path, "--json")
    assert [(row["version"], row["kind"]) for row in rows] == [
        (0, "anchor"),
        (None, "damaged"),
        (2, "anchor"),
    ]
    assert "00000001.json is not valid JSON" in rows[1]["damage"]
    taken_back = [row[0] for row in listed(capsys, tmp_path, "--all") if row[-1] == "back"]
    assert taken_back == ["2", "3"]


def test_a_place_with_no_version_is_an_error(tmp_path, capsys):
    assert main(["versions", str(tmp_path)]) == 2
    assert "no version has been published" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--revision=3", "has no version 3; its oldest is 10"),
        ("--revision=newest", "a published revision must be"),
        ("--timeout=nan", "--timeout must be a positive number"),
        ("--keep-kv-cache", "in_flight='keep'"),
        ("--drain-timeout=-1", "drain_timeout must be"),
        ("--max-unavailable=0", "max_unavailable must be"),
        ("--adapter-name= ", "adapter_name must be"),
    ],
)
def test_a_followers_bad_flag_is_refused_at_once(tmp_path, capsys, flag, message):
    publish(tmp_path, VERSIONS[:1], 10)
    assert main(["follow", str(tmp_path), "http://127.0.0.1:1", flag]) == 2
    assert message in capsys.readouterr().err
