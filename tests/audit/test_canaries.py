import hashlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from iff_fcu_app import api
from iff_fcu_app.audit.canaries import Canaries
from iff_fcu_app.core.config import CanarySettings
from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.messages import unpack_reply
from tests.support.helpers import (
    CLINICS,
    TINY,
    do,
    edit,
    here,
    model_bytes,
    of_clinic,
    open_sites,
    tiny,
    with_rows,
)
from tests.support.records import sign_again

LABELS, ROWS = np.arange(400) % 4, np.arange(400)
IMAGES = np.random.default_rng(0).integers(64, 192, (400, 8, 8, 3), dtype=np.uint8)
PLANTED = ("canary.noise=0.2", "canary.twins=0.3")


def canaries(present=ROWS, free=None, secret=bytes(32), **settings):
    free = np.full(len(present), True) if free is None else free
    return Canaries(secret, CanarySettings(**settings), LABELS, 4, present, free)


def test_the_noise_follows_the_contrast_and_its_mirror_image_undoes_it():
    image = np.zeros((1, 64, 64, 3), np.uint8)
    image[:, :32], image[:, 32:] = 80, 160  # a standard deviation of 40
    planted, mirrored = (
        canaries(noise=0.25).with_noise(image, ROWS[:1], sign).astype(int) for sign in (1, -1)
    )
    noise = planted - image
    assert set(np.unique(noise)) == {-10, 10} and (mirrored - image == -noise).all()
    assert (noise[:, ::2, ::2] == noise[:, 1::2, 1::2]).all() and abs(noise.mean()) < 0.6  # cells of 2 x 2
    assert not canaries().with_noise(np.zeros_like(image), ROWS[:1]).any()


def test_every_image_and_every_site_has_coins_of_its_own():
    same = np.repeat(IMAGES[:1], 400, axis=0)
    signs = [
        np.sign(canaries(secret=s).with_noise(same, ROWS) - same.astype(int)) for s in (bytes(32), b"x" * 32)
    ]
    correlations = np.corrcoef(np.concatenate(signs).reshape(800, -1))[np.triu_indices(800, 1)]
    assert correlations.std() == pytest.approx(192**-0.5, rel=0.05) and abs(correlations).max() < 0.5


def test_twins_get_a_wrong_label_by_a_coin_and_carry_nothing_else():
    planted = canaries(free=ROWS >= 100, twins=0.5, share=0.5)
    changed = planted.training_labels(LABELS) != LABELS
    assert (changed == planted.mislabelled).all() and (planted.wrong_labels != LABELS).all()
    assert not (planted.twins & planted.noisy).any() and not (planted.twins | planted.noisy)[:100].any()
    assert (planted.twins.sum(), changed.sum(), planted.noisy.sum()) == pytest.approx((150, 75, 75), abs=22)
    assert ((planted.with_noise(IMAGES, ROWS) != IMAGES).any(axis=(1, 2, 3)) == planted.noisy).all()


@given(st.sets(st.integers(0, 399), min_size=1))
def test_an_image_keeps_its_canary_when_others_leave(kept):
    present, whole = np.array(sorted(kept)), canaries(twins=0.2)
    rest = canaries(present, twins=0.2)
    assert (
        rest.with_noise(IMAGES[present], ROWS[: len(present)]) == whole.with_noise(IMAGES, ROWS)[present]
    ).all()
    assert (rest.training_labels(LABELS[present]) == whole.training_labels(LABELS)[present]).all()


def test_stored_runs_find_the_canaries_that_they_planted():
    """So these draws must never change."""
    planted = canaries(noise=0.2, share=0.9, twins=0.2)
    trained = planted.with_noise(IMAGES, ROWS).tobytes() + planted.training_labels(LABELS).tobytes()
    assert hashlib.sha256(trained).hexdigest()[:12] == "d7aa3bf7c990"


def test_new_runs_have_noise_and_no_twins_but_an_imported_checkpoint_has_neither():
    planted = load_settings("isic2018-cpu").canaries
    assert planted.noise > 0 and planted.twins == 0
    imported = load_settings("digits", ["model.checkpoint=a.pt", *PLANTED]).canaries
    assert (imported.noise, imported.twins) == (0, 0)


def test_they_are_trained_on_and_only_their_z_scores_leave_the_site(origin, tmp_path):
    grid = do("run", tmp_path, *PLANTED, "unlearn.insist=true", "unlearn.site=site-2", "audit.min-count=5")
    assert model_bytes(tmp_path / "origin") != model_bytes(origin)
    replies = [unpack_reply(e.reply) for e in grid.exchanges if e.client == "CanaryClient"]
    assert [set(reply.metrics) for reply in replies] == 3 * [{"noise", "twins"}]
    for reply in replies:
        score = json.loads(reply.metrics["noise"])
        assert set(score) == {"value", "error", "images"} and score["images"] % 5 == 0 and not reply.weights
    # What a site lends for mixup has no noise, so it gives no coin away.
    (pool,) = [e.arrays["pool"]["images"] for e in grid.exchanges if "pool" in e.arrays]
    clean = {image.tobytes() for site in open_sites(tiny()) for image in site.train.images}
    assert all(image.tobytes() in clean for image in pool)
    with pytest.raises(InputError, match=r"trained with canary\.twins = 0\.3"):
        api.audit(tmp_path, overrides=["canary.twins=0"])


def test_the_audit_knows_whether_the_method_has_pushed_against_the_noise(tmp_path):
    do("train", tmp_path, "canary.noise=0.2")
    for method, steered in {"iff-fcu": True, "puf": True, "ledger": True, "finetune": False}.items():
        audit = here(api.unlearn, tmp_path, site="site-2", method=method, insist=True)[0].audit
        assert {check.steered for check in audit.checks if check.name == "noise"} == {steered}, method
    filtered = {"method": "ledger", "insist": True, "overrides": ["options.ledger.form=filtered"]}
    audit = here(api.unlearn, tmp_path, site="site-2", **filtered)[0].audit
    assert {check.steered for check in audit.checks if check.name == "noise"} == {True}


def test_a_run_from_before_the_canaries_goes_on_without_them(origin, trained, tmp_path):
    manifest = json.loads((trained / "manifest.json").read_text())
    del manifest["settings"]["canary"]
    (trained / "manifest.json").write_text(json.dumps(manifest | {"format": 1}))
    sign_again(trained)
    old_command = [each for each in TINY if not each.startswith("canary.")]
    here(api.run, "digits", out=trained, overrides=[*old_command, "unlearn.method=retrain"])
    do("run", tmp_path / "twin", "unlearn.method=retrain")
    assert model_bytes(trained) == model_bytes(tmp_path / "twin")
    with pytest.raises(InputError, match=r"canary\.noise"):
        api.run("digits", out=trained, overrides=[*old_command, "canary.noise=0.3"])


@pytest.fixture
def one_patient(clinic):
    """The first clinic has a patient with all of its first 24 images, whose splits are given."""

    def regroup(rows):
        at_first = [row for row in rows if CLINICS[0] in row]
        for row in rows:
            if row in at_first[:24]:
                yield f"{row.rpartition(',')[0]},many,train"
            else:
                patient = int(row.rpartition(",p")[2])
                yield f"{row},{('train', 'validation', 'train', 'test')[patient // 3 % 4]}"

    edit(clinic, lambda text: with_rows(regroup)(text).replace("group", "group,split"))
    return clinic


def test_one_patient_is_tested_if_there_are_enough_images_and_told_if_there_are_not(one_patient, tmp_path):
    memorising = ("train.rounds=6", "train.local-steps=20", "train.learning-rate=3e-3", "canary.noise=1")
    do("train", run := tmp_path / "run", *of_clinic(one_patient), *memorising)
    keywords = {"site": CLINICS[0], "method": "benchmarks.controls:Untouched", "insist": True}
    audit = here(api.unlearn, run, patients="many", **keywords)[0].audit
    (noise,) = [check for check in audit.checks if check.name == "noise" and check.state == "served"]
    assert noise.images == 20 and noise.before == noise.candidate > 3 and audit.verdict == "residue"

    audit = here(api.unlearn, run, patients="p1", **keywords | {"site": CLINICS[1]})[0].audit
    assert audit.verdict == "inconclusive" and "noise" not in [check.name for check in audit.checks]
    assert any("under 50 images with canaries" in limit for limit in audit.limits)
