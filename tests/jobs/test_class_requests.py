"""A class that leaves every site in one request, and `iff-fcu partition`."""

import csv
import shutil
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from iff_fcu_app import api
from iff_fcu_app.core.config import DicomRules
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.decoding.images import decode
from iff_fcu_app.data.public import central_test_set
from strategies.carried_sums import carried_sums
from tests.support import plain
from tests.support.helpers import (
    CLINICS,
    do,
    here,
    model_bytes,
    noise,
    of_clinic,
    rounds_of,
    snapshot,
    tiny,
    write_clinic,
)

INSIST = "unlearn.insist=true"
LABELS = load_digits().target


@pytest.fixture(autouse=True)
def no_page():
    with mock.patch("iff_fcu_app.jobs.dispatch.refresh_report"):  # which takes a second
        yield


def label_of(image):
    return LABELS[int(image.path.removeprefix("digits[").removesuffix("]"))]


def test_one_request_takes_the_class_from_every_site_and_can_be_repeated_redone_and_followed(
    trained, command
):
    before = api.partition(trained, progress=False)
    summary, _ = here(api.unlearn, trained, classes="3", method="iff-fcu", insist=True)
    (request,) = summary.requests
    holders = sorted({image.site for image in before if label_of(image) == 3})
    assert len(holders) > 1 and request.sites == [f"{site} (part 1)" for site in holders]
    assert (summary.forgotten, request.classes) == ("class 3", ["3"])

    after = api.partition(trained, progress=False)
    assert after == [image.model_copy(update={"removed": label_of(image) == 3}) for image in before]
    counts = Counter((image.site, image.split) for image in after if not image.removed)
    for site in summary.sites[:3]:
        assert [site.train, site.validation, site.test] == [
            counts[site.name, split] for split in ("train", "validation", "test")
        ]
    status, out, _ = command("partition", trained)
    assert status == 0 and list(csv.DictReader(out.splitlines())) == [
        image.model_dump() | {"removed": "true" if image.removed else "false"} for image in after
    ]

    assert not here(api.unlearn, trained, classes="3")[1].exchanges
    assert "--class 3 --method retrain`" in summary.next_step
    redone, _ = here(api.unlearn, trained, classes="3", method="retrain", insist=True)
    assert [(each.state, each.basis) for each in redone.requests] == [
        ("replaced", "approximate"),
        ("served", "exact"),
    ]
    assert redone.rows[-1].accuracy_forgotten == 0
    assert "Accuracy on the forgotten classes" in command("status", trained)[1]
    assert "every site&#39;s images of the class 3" in api.report(trained).read_text()

    # A site leaves later. The class's other parts still answer its audit.
    assert here(api.unlearn, trained, site=holders[0], method="auto", insist=True)[0].shown.method == "ledger"
    summary, grid = here(api.audit, trained, site="class 3")
    assert summary.audit.later_request == 3 and summary.audit.basis == "exact"
    assert {each.site for each in grid.exchanges if each.client == "AuditClient"} == set(holders[1:])


def write_with_rare_class(root):
    """The clinic, in which Graz has a third class too, and Linz has nothing else."""
    table = write_clinic(root)
    rows = [
        f"{noise(root / f'rare/{n}.png', 500 + n)},rare,{'Graz' if n < 10 else 'Linz'},r{n}"
        for n in range(30)
    ]
    table.write_text(table.read_text() + "\n".join(rows) + "\n")
    return table


def test_a_site_with_only_that_class_leaves_whole_and_a_purge_takes_all_of_it(tmp_path, monkeypatch):
    monkeypatch.setenv("IFF_FCU_CACHE", str(tmp_path / "cache"))
    table = write_with_rare_class(tmp_path / "clinic")
    do("train", run := tmp_path / "run", *of_clinic(table), nodes=4)
    summary, grid = here(api.unlearn, run, classes="rare", method="fcu", insist=True)
    assert summary.shown.sites == ["Graz (part 1)", "Linz"]
    assert [len(calls) for calls in rounds_of(grid.exchanges)][-1] == 3
    # Naming the site that left with the class stands for that request, with its part.
    summary, _ = here(api.unlearn, run, site="Linz", method="retrain", insist=True)
    assert [each.sites for each in summary.requests] == [["Graz (part 1)", "Linz"]] * 2

    rare = [image for image in api.partition(run, progress=False) if "/rare/" in image.path]
    assert len(rare) == 30 and all(image.removed and image.split for image in rare)
    pixels = decode(tmp_path / "clinic/rare/3.png", 16, DicomRules()).pixels.tobytes()
    assert pixels in b"".join(snapshot(tmp_path / "cache").values())
    assert api.purge(run).leftovers == [] and pixels not in b"".join(snapshot(tmp_path / "cache").values())

    shutil.rmtree(tmp_path / "clinic" / "rare")
    write_clinic(tmp_path / "clinic")
    assert not any(image.removed for image in api.partition(run, progress=False))
    here(api.train_more, run, to_round=3)
    with pytest.raises(api.InputError, match="purged"):
        api.unlearn(run, classes="rare", method="finetune")


def test_with_a_frozen_backbone_the_model_is_the_one_that_never_saw_the_class(tmp_path):
    frozen = ("model.freeze=true", "train.strategy=ridge", "unlearn.method=exact", INSIST)
    do("train", run := tmp_path / "run", *frozen)
    summary, _ = here(api.unlearn, run, classes=["3", "5"])
    assert (summary.forgotten, summary.audit.verdict) == ("classes 3 and 5", "forgotten")
    assert (
        api.verify(run).verified
        and summary.rows[-1].accuracy_forgotten == 0 < summary.rows[0].accuracy_forgotten
    )
    do("train", twin := tmp_path / "twin", *frozen)
    for site in ("site-1", "site-2", "site-3"):
        counts = np.sum(list(RunFolder(twin).manifest().sites[site].counts.values()), axis=0)
        here(api.unlearn, twin, site=site, classes=[name for name in "35" if counts[int(name)]])
    assert model_bytes(run) == model_bytes(twin)


def test_the_scores_are_on_the_central_test_set_whoever_has_left(tmp_path):
    settings = ("sites.central-test=true", "train.local-steps=20")
    do("train", tmp_path, *settings)
    summary, _ = here(api.unlearn, tmp_path, classes="3", method="finetune", insist=True)
    central = central_test_set(tiny(*settings), None)
    listed = [image for image in api.partition(tmp_path, progress=False) if not image.site]
    assert [label_of(image) for image in listed] == central.labels.tolist() and len(listed) == 60
    with torch.no_grad():
        for row, file in zip(summary.rows, ("origin/model.safetensors", "model.safetensors"), strict=True):
            hits = (
                plain.load(tmp_path, file).eval()(plain.normalise(tmp_path, central.images)).argmax(1).numpy()
                == central.labels
            )
            expected = [
                100 * hits[rows].mean() for rows in (slice(None), central.labels == 3, central.labels != 3)
            ]
            assert [row.accuracy, row.accuracy_forgotten, row.accuracy_retained] == pytest.approx(expected)


def test_changed_data_could_hide_the_class_so_the_request_is_refused(clinic, tmp_path):
    do("train", run := tmp_path / "run", *of_clinic(clinic))
    clinic.write_text(clinic.read_text().replace(f"benign,{CLINICS[0]}", f"malignant,{CLINICS[0]}", 2))
    with pytest.raises(api.InputError, match="cannot tell which sites have the class"):
        here(api.unlearn, run, classes="benign", overrides=["unlearn.accept-changed-data=true"])
    with pytest.raises(api.InputError, match="Graz are not those"):
        api.partition(run, progress=False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Name what leaves"),
        (["--class", "11"], "Unknown class '11'"),
        (["--patient", "7"], "Name that with --site"),
        (["--class", "3", "--method", "fukd"], "one site only"),
        ([word for n in range(10) for word in ("--class", n)], "nothing but the classes"),
    ],
)
def test_bad_input_is_refused_before_any_work(command, trained, arguments, words):
    before = snapshot(trained)
    status, _, err = command("unlearn", trained, *arguments)
    assert status == 2 and words in err and snapshot(trained) == before, err


def test_a_class_whose_training_images_left_approximately_is_not_called_never_trained_on(trained, tmp_path):
    images = [image for image in api.partition(trained, progress=False) if label_of(image) == 3]
    for site in sorted({image.site for image in images if image.split == "train"}):
        listed = [image.path for image in images if (image.site, image.split) == (site, "train")]
        (tmp_path / "list.txt").write_text("\n".join(listed))
        here(api.unlearn, trained, site=site, images=tmp_path / "list.txt", method="finetune", insist=True)
    before = model_bytes(trained)
    with pytest.raises(api.InputError, match="only held-out images of the class 3"):
        api.unlearn(trained, classes="3", method="finetune")
    summary, _ = here(api.unlearn, trained, classes="3", method="retrain", insist=True)
    assert model_bytes(trained) != before and "trained anew" in summary.audit.reasons[0]


def test_each_site_keeps_its_own_sum_through_a_class_request():
    sums = {"a": np.array([1.0, 0, 0]), "b": np.array([0, 2.0, 0]), "c": np.array([0, 0, 4.0])}
    total, shares = sum(sums.values()), dict.fromkeys(sums, 1 / 3)
    carried = dict(carried_sums(sums.get, total, total / 2, shares, hosts=["a", "b"]))
    np.testing.assert_allclose(list(carried.values()), np.array(list(sums.values())) / 2, atol=1e-12)
