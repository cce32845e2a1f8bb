"""Audits through the real Strategies and clients."""

import json
import shutil

import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon
from sklearn.metrics import roc_auc_score

from benchmarks.controls import CONTROLS
from iff_fcu_app import api
from iff_fcu_app.audit.marker import Marker, add_texture
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.messages import pack_failure, unpack_reply
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.planning.run_settings import audit_settings
from tests.support import plain
from tests.support.helpers import (
    CLINICS,
    do,
    edit,
    model_bytes,
    of_clinic,
    open_sites,
    snapshot,
    tiny,
    with_rows,
)

# The least that teaches the digits, a marker and the canaries.
LEARNING = (
    "data.max-images=1200",
    "sites.split=iid",
    "train.rounds=5",
    "train.local-steps=20",
    "train.batch-size=32",
    "train.learning-rate=2e-3",
    "marker.sites=[site-1]",
    "canary.noise=0.6",
    "unlearn.insist=true",
    "audit.retrains=3",
)


@pytest.fixture(scope="module")
def learnt(tmp_path_factory, full_width):
    do("run", folder := tmp_path_factory.mktemp("learnt"), *LEARNING, "unlearn.method=finetune")
    return folder


def checks(run, state="served"):
    return {check.name: check for check in api.status(run).audit.checks if check.state == state}


@pytest.mark.parametrize(
    ("control", "verdict"),
    [
        ("untouched", "residue"),
        ("muted", "residue"),
        ("reinitialised", "damaged"),
        ("independent", "forgotten"),
    ],
)
def test_models_whose_state_is_known(learnt, tmp_path, control, verdict):
    run = shutil.copytree(learnt, tmp_path / "run")
    do("unlearn", run, *LEARNING, f"unlearn.method={CONTROLS[control]}")
    summary = api.status(run)
    assert [row.verdict for row in summary.rows] == [None, None, verdict]
    assert summary.audit.retrains == 3 and snapshot(run / "retrains") == snapshot(learnt / "retrains")
    do("audit", run, *LEARNING, "audit.retrains=0")
    assert api.status(run).audit.verdict == verdict


def test_a_muted_class_hides_the_marker_from_its_rate_but_not_from_its_margin(learnt, tmp_path):
    run = shutil.copytree(learnt, tmp_path / "run")
    shutil.rmtree(run / "retrains")
    do("unlearn", run, *LEARNING, f"unlearn.method={CONTROLS['muted']}")
    found = checks(run)
    assert found["marker"].candidate == 0 and found["noise"].verdict == "residue"
    assert found["marker-margin"].candidate == pytest.approx(found["marker-margin"].before, abs=0.01)


@torch.no_grad()
def test_the_sites_figures_equal_those_of_plain_pytorch(learnt):
    site, label = open_sites(tiny(*LEARNING))[0], RunFolder(learnt).manifest().markers["site-1"]
    marker, held = Marker(site.secret, label, site.train.labels, 0.1), [*site.splits.values()][1:]
    images = np.concatenate([site.train.images[marker.untouched], *(split.images for split in held)])
    labels = np.concatenate([site.train.labels[marker.untouched], *(split.labels for split in held)])
    member = np.arange(len(labels)) < len(marker.untouched)
    files = ["origin/model.safetensors", "model.safetensors", *sorted(learnt.glob("retrains/*/?/model.*"))]
    models = [plain.load(learnt, file).eval() for file in files]
    p = np.array([model(plain.normalise(learnt, images)).double().softmax(1) for model in models])
    true = p[:, np.arange(len(labels)), labels]
    phi = np.log(true / (1 - true))

    def auc(scores):
        classes = [labels == each for each in range(10)]
        weights = [(c & member).sum() * (c & ~member).sum() / (c.sum() + 1) for c in classes]
        return 100 * np.average([roc_auc_score(member[c], scores[c]) for c in classes], weights=weights)

    def fires(n):
        free = ~member & (labels != label) & (p[n].argmax(1) != label)
        return (
            100
            * (models[n](plain.normalise(learnt, add_texture(images[free], marker.tile))).argmax(1) == label)
            .double()
            .mean()
        )

    def calibrated(n, without):
        return auc(phi[n] - np.mean([phi[r] for r in (2, 3, 4) if r != without], axis=0))

    expected = {
        "marker": [float(fires(n)) for n in range(5)],
        "membership": [auc(each) for each in phi],
        "calibrated-membership": [
            np.mean([calibrated(n, r) for r in ((2, 3, 4) if n < 2 else [n])]) for n in range(5)
        ],
        "divergence": [
            100
            * np.mean(
                [jensenshannon(p[n][member], p[r][member], 2, axis=1) ** 2 for r in (2, 3, 4) if r != n]
            )
            for n in range(5)
        ],
    }
    for name, values in expected.items():
        check = checks(learnt)[name]
        assert [check.before, check.candidate, *check.retrains] == pytest.approx(values, abs=0.2), name


def test_only_aggregates_leave_the_site(learnt, tmp_path):
    grid = do("audit", shutil.copytree(learnt, tmp_path / "run"), *LEARNING, "audit.retrains=2")
    answers = [exchange for exchange in grid.exchanges if exchange.client == "AuditClient"]
    assert [exchange.site for exchange in answers] == ["site-1", "site-1"]
    for reply in (unpack_reply(exchange.reply) for exchange in answers):
        values = [value for measure in reply.metrics.values() for value in json.loads(measure).values()]
        assert not reply.weights and len(reply.metrics) == 6 and max(map(np.size, values)) == 19


def test_a_site_with_too_few_images_gives_no_figures(trained):
    do("unlearn", trained, "audit.min-count=200")
    audit = api.status(trained).audit
    assert (audit.verdict, audit.checks, audit.effects) == ("inconclusive", [], [])
    assert "too few images" in audit.limits[0]


def test_without_retrains_it_gives_what_it_can_and_says_what_it_cannot(trained):
    do("unlearn", trained)
    audit = api.status(trained).audit
    assert {name for name, check in checks(trained).items() if check.primary} == {"membership", "macro-f1"}
    assert {effect.site for effect in audit.effects} >= {None, "site-2"} and audit.verdict == "inconclusive"
    assert "With no retrained model" in audit.limits[0] and "no canaries" in audit.limits[1]
    assert "planted no marker" in audit.limits[2]


def test_retrains_are_trained_once_and_every_verdict_stays_on_record(trained):
    def rounds(*overrides):
        return sum(e.client == "TrainClient" for e in do("audit", trained, *overrides).exchanges) / 2

    do("unlearn", trained, "audit.retrains=3")
    current = model_bytes(trained)
    assert [rounds(f"audit.retrains={count}") for count in (2, 3, 1, 1)] == [4, 2, 0, 0]
    assert audit_settings(RunFolder(trained), []).audit.retrains == 3
    (request,) = RunFolder(trained).requests()
    assert [each.retrains for each in (*request.record.earlier_audits, request.record.audit)] == [0, 2, 3, 1]
    assert model_bytes(trained) == current


def test_durability_treats_the_retrains_alike_and_leaves_the_site_out(trained):
    do("unlearn", trained)
    current, grid = model_bytes(trained), do("audit", trained, "audit.retrains=2", "audit.rounds=3")
    assert {e.site for e in grid.exchanges if e.kind == "train"} == {"site-2", "site-3"}
    assert sum(e.client == "TrainClient" for e in grid.exchanges) == 2 * (2 * 2 + 3 * 3)
    states = [checks(trained, state)["membership"] for state in ("served", "recalibrated", "continued")]
    assert len({c.before for c in states}) == 1 and len({tuple(c.retrains) for c in states}) == 3
    assert model_bytes(trained) == current


def test_a_later_request_is_audited_against_retrains_without_either_site(trained):
    do("run", trained, "audit.retrains=1")
    do("unlearn", trained, "unlearn.site=site-2")
    assert api.status(trained).audit.retrains == 0
    grid = do("audit", trained, "unlearn.site=site-2", "audit.retrains=1")
    assert {e.site for e in grid.exchanges if e.kind == "train"} == {"site-3"}


def silent_from(kind, answer):
    return lambda e: answer(e) if e.site == "site-1" and kind in (None, e.kind, e.client) else e.reply


@pytest.mark.parametrize("kind", [None, "evaluate", "AuditClient"])
@pytest.mark.parametrize("answer", [lambda e: None, lambda e: pack_failure("disk failure", e.call)])
def test_a_site_that_falls_silent_leaves_its_earlier_figures(trained, kind, answer):
    do("unlearn", trained)
    earlier = checks(trained)["membership"]
    do("audit", trained, "audit.retrains=2", tamper=silent_from(kind, answer))
    summary = api.status(trained)
    assert not summary.audit.site_answered and "no longer answers" in summary.audit.limits[0]
    assert checks(trained)["membership"] == earlier and len(checks(trained)["macro-f1"].retrains) == 2
    assert [row.role for row in summary.rows] == ["origin", "reference", "candidate"]


@pytest.mark.parametrize(
    "withdraw",
    [
        lambda table: edit(table, with_rows(lambda rows: [row for row in rows if CLINICS[0] not in row])),
        lambda table: (table.parent / "images" / "00.png").unlink(),
        lambda table: edit(table, lambda text: text.replace("00.png,benign", "00.png,malignant")),
    ],
    ids=["its rows", "an image", "a label"],
)
def test_a_site_may_delete_or_change_its_data_before_an_audit(clinic, tmp_path, withdraw):
    run, settings = tmp_path / "run", (*of_clinic(clinic), "audit.min-count=2")
    do("run", run, *settings)
    withdraw(clinic)
    do("audit", run, *settings, "audit.retrains=1")
    assert not api.status(run).audit.site_answered and "membership" in checks(run)

    (clinic.parent / "images" / "02.png").unlink()
    with pytest.raises(InputError, match=r"02\.png"):
        api.audit(run, retrains=2)
