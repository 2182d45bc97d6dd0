"""The password and the signature of an input's URL reach no log, message or stored file."""

import json
import logging
import subprocess
import sys

import numpy as np
import pytest
import tifffile

import pipeline
from pipeline.base.redaction import without_secrets
from pipeline.cli import main

SECRET = "s3cr3t"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:p@ss@example.org/a@b.tif?sig=1", "https://example.org/a@b.tif"),
        (
            "at https://example.org/a?id=7&X-Amz-Signature=a/b: 403",
            "at https://example.org/a?id=7: 403",
        ),
        ("url='http://example.org/a.tif?anything=1', then", "url='http://example.org/a.tif', then"),
        ("ftp://me:pw@example.org/a.tif", "ftp://example.org/a.tif"),
        ("abfss://container@account.example.org/a?.tif", None),
        ("/data/what?.tif", None),
    ],
)
def test_a_url_loses_its_secrets_and_any_other_path_stays(text, expected):
    assert without_secrets({"key": [text, 1]}) == {"key": [expected or text, 1]}


@pytest.fixture
def signed(server, tmp_path):
    pixels = np.zeros((64, 64), np.uint8)
    pixels[8:24, 8:24] = pixels[40:56, 40:56] = 200
    for name in ("a", "b"):
        tifffile.imwrite(tmp_path / f"{name}.tif", np.stack([pixels] * 2), tile=(32, 32), metadata={"axes": "TYX"})
    tifffile.imwrite(tmp_path / "mask.tif", np.ones_like(pixels))
    return lambda name, version=1: f"{server.url.replace('://', f'://me:{SECRET}@')}/{name}.tif?sig={SECRET}{version}"


def command(tmp_path, signed, names, *options, version=1):
    paths = [signed(name, version) for name in names]
    config = {
        "input": {"path": paths if len(paths) > 1 else paths[0]},
        "mask": signed("mask", version),
        "instances": {"of": {"channel": 0, "above": 100}},
        "kmeans": {"clusters": 2, "shared": len(paths) > 1},
        "compute": {"device": "cpu"},
        "output": {"path": str(tmp_path / "out")},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    return main(["run", str(tmp_path / "config.yaml"), *options])


@pytest.mark.parametrize("names", [["a"], ["a", "b", "absent"], ["absent"]], ids="+".join)
def test_a_run_on_signed_urls_shows_and_stores_no_secret(tmp_path, signed, names, capfd, caplog, on_threads):
    with caplog.at_level(logging.INFO):
        command(tmp_path, signed, names, "--dry-run")
        assert (command(tmp_path, signed, names) != 0) == ("absent" in names)
    shown = "".join(capfd.readouterr()) + caplog.text
    assert f"/{names[0]}.tif" in shown and SECRET not in shown
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert bool(files) == ("a" in names)
    assert not [path for path in files if SECRET.encode() in path.read_bytes() or SECRET in str(path)]


def test_a_new_signature_names_the_same_input(tmp_path, signed, capfd, on_threads):
    assert command(tmp_path, signed, ["a"]) == 0
    assert pipeline.Result(tmp_path / "out").summary["instances"] == 2
    assert command(tmp_path, signed, ["a"], version=2) == 0
    assert "already complete" in capfd.readouterr().err
    assert command(tmp_path, signed, ["b"]) == 2


def test_a_url_among_the_arguments_of_a_function_is_passed_whole_and_stored_as_a_digest(tmp_path, signed, on_threads):
    def run(version):
        instances = {"function": f"{tmp_path}/f.py:f", "arguments": {"weights": signed("w", version)}}
        config = {"input": {"path": tmp_path / "mask.tif"}, "output": {"path": tmp_path / "out"}}
        return pipeline.run(config | {"instances": instances, "compute": {"device": "cpu"}})

    (tmp_path / "f.py").write_text(f"def f(pixels, weights): return pixels * (weights.count({SECRET!r}) == 2)")
    assert run(1).summary["instances"] == run(1).summary["instances"] == 1
    assert not [
        path for path in (tmp_path / "out").rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ]
    with pytest.raises(pipeline.UserError, match=r"instances\.arguments"):
        run(2)


def test_a_traceback_shows_no_secret():
    fail = f"cli.main = lambda: int('https://me:{SECRET}@example.org/a?sig={SECRET}')"
    line = [sys.executable, "-c", f"from pipeline import cli; {fail}; cli.entry()"]
    shown = subprocess.run(line, capture_output=True, text=True, check=False).stderr
    assert "ValueError" in shown and "example.org/a" in shown and SECRET not in shown
