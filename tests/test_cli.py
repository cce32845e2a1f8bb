"""The commands, as far as they go without Flower."""

import csv
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from iff_fcu_app import api
from iff_fcu_app.data.readers.isic2018 import IMAGES
from tests.support import plain
from tests.support.helpers import TINY, do, edit, flags, manual_code, of_clinic, snapshot


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "digit"], ["'digit'", "digits, isic2018, isic2018-cpu"]),
        (["run", "--set", "train.epochs=1"], ["train.epochs", "train.rounds"]),
        (["run", "--set", "unlearn.p-mixup=2"], ["'2'", "at most 1"]),
        (
            ["run", "--set", "unlearn.method=erase"],
            ["'erase'", "iff-fcu, fcu, federaser", "scratch, retrain"],
        ),
        (["run", "--set", "unlearn.site=site-6"], ["'site-6'", "site-1, site-2, site-3, site-4, site-5"]),
        (["run", "--set", "model.name=resnet-18"], ["'resnet-18'", "resnet18"]),
        (["run", "--set", "sites.count=500"], ["too few", "500"]),
        (["run", "isic2018", "--set", "unlearn.pool-size=8000"], ["At 224 px, use at most 7133"]),
        (["run", "isic2018", *flags("unlearn.pool-size=8000", "unlearn.method=fcu")], ["needs data.path"]),
        (["run", "isic2018", "--set", "data.path=~nobody-here/a"], ["does not exist"]),
        (["run", "isic2018", "--set", "data.path=" + "a" * 300], ["too long"]),
        (
            ["unlearn", "run", "--site", "site-1", "--set", "unlearn.site=site-2"],
            ["site-2 contradicts 'site-1'"],
        ),
        (["status", "~runs/x"], ["is not a folder"]),
        (["run", "isic2018-cpu"], ["needs data.path"]),
        (["run", "isic2018-cpu", "--set", "data.path=nowhere"], ["nowhere does not exist"]),
        (["run", "--out", "run"], ["belongs to other settings", "sites.count = 3 (not 5)"]),
        (["train", "--out", "run", *flags(*TINY, "seed=1")], ["seed = 0 (not 1)"]),
        (["train", "--out", "run/origin"], ["not a run folder"]),
        (["train", "--out", "run/model.json"], ["not a run folder"]),
        (["train", "--out", "run/model.json/below"], ["Cannot write"]),
        (["unlearn", "run", "--site", "site-4"], ["'site-4'", "site-1, site-2, site-3."]),
        (["unlearn", "run", "--site", "site-1", "--method", "FCU"], ["Did you mean 'fcu'"]),
        (["unlearn", "run", "--site", "site-1", "--set", "train.rounds=9"], ["train.rounds = 2 (not 9)"]),
        (["unlearn", "nowhere", "--site", "site-1"], ["nowhere is not a folder"]),
        (["audit", "run"], ["No site has been removed", "iff-fcu unlearn"]),
        (["purge", "run", "--yes"], ["No site has been removed"]),
        (["purge", "nowhere", "--yes"], ["nowhere is not a folder"]),
        (["report", "run", "--out", "run/model.safetensors"], ["ends in .html"]),
        (["run", "--set", "audit.retrains=31"], ["at most 30"]),
        (["status", "."], ["has no manifest.json"]),
        (["predict", "run", "a.jpg"], ["a.jpg is neither"]),
        (["predict", "run", "run"], ["holds no JPEG, PNG, TIFF, BMP, WebP, PGM or DICOM"]),
        (
            ["predict", "run", "run/model.json", "run/manifest.json"],
            ["model.json: not a", "manifest.json: not a"],
        ),
    ],
)
def test_bad_input_exits_2_and_touches_nothing(command, trained, tmp_path, arguments, words):
    before = snapshot(tmp_path), sorted(tmp_path.rglob("*"))
    status, out, err = command(*arguments)
    assert (status, out) == (2, "")
    assert all(word in err for word in words), err
    assert (snapshot(tmp_path), sorted(tmp_path.rglob("*"))) == before


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_no_reason_to_use_the_cpu(command):
    status, _, err = command("run", "--set", "compute.device=cuda")
    assert status == 2 and "finds no GPU" in err


def test_status_as_json_and_as_a_table(command, trained):
    do("run", trained, "audit.retrains=1")
    status, out, _ = command("status", trained, "--json")
    rows = json.loads(out)["rows"]
    assert status == 0
    assert [(r["model"], r["role"]) for r in rows] == [
        ("origin", "origin"),
        ("retrain", "reference"),
        ("iff-fcu", "candidate"),
    ]
    page = command("status", trained)[1]
    for row in rows:
        (line,) = [line for line in page.splitlines() if line.startswith(f" {row['model']}")]
        keys = ("accuracy", "macro_f1", "balanced_accuracy", "error_test", "error_retain", "error_forget")
        assert line.split()[1:7] == [f"{row[key]:.1f}" for key in keys]
        assert row["seconds"] > 0


def test_predictions_equal_plain_pytorchs(command, origin, isic):
    (isic / ".thumbnails").mkdir()
    (isic / ".thumbnails" / "a.jpg").touch()
    status, out, err = command("predict", origin, isic)
    assert "Left out" in err and "HAM10000_metadata.csv" in err and "thumbnails" not in err
    header, *rows = csv.reader(io.StringIO(out))
    files = sorted((isic / IMAGES).iterdir())
    assert status == 0 and header == ["path", "prediction", *"0123456789"]
    assert [row[0] for row in rows] == list(map(str, files))

    pixels = [np.array(Image.open(file).resize((16, 16), Image.Resampling.BILINEAR)) for file in files]
    expected = plain.load(origin).eval()(plain.normalise(origin, pixels)).softmax(1).detach()
    np.testing.assert_allclose(np.float64([row[2:] for row in rows]), expected, atol=2e-6)
    assert [int(row[1]) for row in rows] == expected.argmax(1).tolist()
    (first,) = json.loads(command("predict", origin, files[0], "--json")[1])["predictions"]
    assert list(first["probabilities"].values()) == pytest.approx(expected[0].tolist(), abs=2e-6)


def test_a_file_name_stays_text_in_the_csv(command, origin, tmp_path):
    name = '=SUM(1,"2").png'
    Image.new("L", (4, 4)).save(tmp_path / name)
    assert list(csv.reader(io.StringIO(command("predict", origin, name)[1])))[1][0] == f"./{name}"


@pytest.mark.parametrize("arguments", [["--help"], ["status", "."]])
def test_quick_commands_import_no_heavy_library(origin, arguments):
    code = "from iff_fcu_app.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", code, *arguments],
        cwd=origin,
        capture_output=True,
        text=True,
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "ray", "flwr", "pandas", "sklearn", "scipy", "matplotlib"}


def test_the_manuals_plain_pytorch_example_agrees_with_predict(origin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(origin, "runs/mine")
    Image.radial_gradient("L").save("image.png")
    exec(manual_code("models")[1], scope := {})
    (prediction,) = api.predict("runs/mine", "image.png")
    assert scope["probabilities"] == pytest.approx(prediction.probabilities, abs=1e-6)


def test_a_finished_audit_prints_every_check(command, trained):
    do("run", trained, "audit.retrains=1")
    status, out, _ = command("audit", trained)
    audit = json.loads(command("audit", trained, "--retrains", 1, "--json")[1])["audit"]
    assert status == 0 and f"Verdict: {audit['verdict']}." in out and "cannot prove it" in out
    assert all(f" {check['candidate']:.1f} " in out for check in audit["checks"])
    assert "An audit cannot change that" in command("audit", trained, "--set", "unlearn.tau=2")[2]


def test_no_name_of_a_class_or_a_site_collides_with_ours(command, clinic, tmp_path):
    edit(
        clinic,
        lambda text: (
            text.replace("benign", "path").replace("malignant", "prediction").replace("Graz", "__metadata__")
        ),
    )
    settings = (*of_clinic(clinic), "unlearn.site=Zürich", "unlearn.method=federaser", "unlearn.insist=true")
    do("run", run := tmp_path / "run", *settings)
    header = command("predict", run, clinic.parent / "images" / "00.png")[1].splitlines()[0]
    assert header == "path,prediction,class path,class prediction"
