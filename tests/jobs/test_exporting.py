"""The ONNX file as its recipient uses it, the model card, and the copies to recall."""

import hashlib
import json

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError, JobError
from tests.support.helpers import do, here, model_bytes, noise, of_clinic
from tests.support.study import MARY

pytestmark = pytest.mark.usefixtures("brief_audit")
FROZEN = ("model.freeze=true", "train.strategy=ridge", "model.layers=[layer1]", "model.random-features=8")
BRANCHING = """
from torch import nn

class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.mean() < -1.9 else -x)

def build(num_classes):
    return Net(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, num_classes))
"""


@pytest.mark.parametrize("settings", [(), FROZEN], ids=["trained", "frozen"])
def test_the_file_answers_as_predict_does(clinic, tmp_path, command, settings):
    do("train", run := tmp_path / "run", *of_clinic(clinic), *settings)
    status, out, errors = command("export", run, "--out", path := tmp_path / "model.onnx", "--json")
    assert status == 0, errors
    files = [noise(tmp_path / f"{n}.png", n) for n in range(5)]
    pixels = [Image.open(file).resize((16, 16), Image.Resampling.BILINEAR) for file in files]
    session = onnxruntime.InferenceSession(path)
    found, _ = session.run(None, {"images": (np.array(pixels).transpose(0, 3, 1, 2) / 255).astype("f4")})
    predictions = api.predict(run, files, progress=False)
    np.testing.assert_allclose(found, [list(each.probabilities.values()) for each in predictions], atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(
        predictions[0].probabilities
    )
    card = (tmp_path / "model-card.md").read_text()
    assert json.loads(out)["version"] == 1 and "Nothing has been removed" in card
    assert all(
        hashlib.sha256(content).hexdigest() in card for content in (path.read_bytes(), model_bytes(run))
    )


def test_a_request_lists_the_copies_to_recall_and_its_certificate_waits_for_them(study, tmp_path, command):
    def export(name, **keywords):
        return api.export(study.run, out=tmp_path / f"{name}.onnx", progress=False, **keywords)

    def answer():
        page = api.certificate(study.run, request=2, out=tmp_path / "page.html").read_text()
        return page.partition("<h1")[2].split()[4]

    first = export("first", to="Acme Ltd")
    assert study.unlearn(patients=f"p{study.held_out}")[0].recall == []  # which it never learnt from
    summary, _ = study.unlearn(patients=f"p{study.trained}", method="auto", reference="DPO-7")
    assert summary.recall == [first] and "Recall export 1 (first.onnx" in command("status", study.run)[1]
    here(api.evaluate, study.run)
    second = export("second")
    card = second.card.read_text()
    assert "approximate" in card and "Mean of the classes" in card and "DPO-7" not in card
    assert second.version == 2 and api.status(study.run).recall == [first]
    assert study.unlearn(site=(), request=2)[0].recall == [first, second]
    assert "has not been evaluated" in export("third").card.read_text()

    api.purge(study.run)
    assert answer() == "Partly."
    with pytest.raises(InputError, match="still that model"):
        api.recall(study.run, export=1)
    for record in (first, second):
        record.path.unlink()
        summary = api.recall(study.run, export=record.number)
    assert summary.recall == [] and answer() == "Yes." and api.verify(study.run)
    assert [each.number for each in study.unlearn(site=MARY, method="auto")[0].recall] == [3]
    (study.run / "exports" / "0003.json").unlink()
    assert not api.verify(study.run)


def test_a_file_that_would_answer_otherwise_is_not_written(mine, tmp_path):
    mine(BRANCHING)
    do("train", run := tmp_path / "run", "model.name=mine:build")
    with pytest.raises(JobError, match="does not answer as `predict` does"):
        api.export(run, out=tmp_path / "model.onnx", progress=False)
    assert not list(tmp_path.glob("model*")) and api.status(run).exports == []


def test_refusals(trained, command, monkeypatch):
    assert "ends in .onnx" in command("export", trained, "--out", "model.pt")[2]
    assert "has no export 1" in command("recall", trained, "--export", "1")[2]
    monkeypatch.setattr("iff_fcu_app.jobs.exporting.find_spec", lambda name: None)
    status, _, errors = command("export", trained, "--out", "model.onnx")
    assert status == 2 and "iff-fcu[onnx]" in errors


def test_a_card_has_no_scores_from_removed_images_though_the_model_is_the_same(study, tmp_path):
    here(api.evaluate, study.run)
    study.unlearn(patients=f"p{study.held_out}")
    record = api.export(study.run, out=tmp_path / "model.onnx", progress=False)
    assert record.version == 1 and "has not been evaluated" in record.card.read_text()
