"""Every command, for each task beside classification."""

import json
import shutil
from unittest import mock

import nibabel
import numpy as np
import pytest
from PIL import Image

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.cache import cache_folder
from tests.support.grid import WatchedGrid
from tests.support.helpers import CLINICS, HEAD, ROOT, connected_to, here, model_bytes
from tests.support.shapes import CLASSES, COUNT, SIZE, TASKS, drawn, write_study

GRAZ, MARY, ZURICH = CLINICS
PLANTED = (f"marker.sites=[{GRAZ}]", "marker.share=0.25", "canary.noise=0.1", "canary.twins=0.3")
FEW = ("audit.min-count=2", "train.augment=[horizontal-flip]", "train.insist=true")
FROZEN = (
    "model.name=small-resnet",
    "model.freeze=true",
    "train.strategy=ridge",
    "model.layers=[act1,layer1]",
    "options.ridge.penalty=1e-4",
)
HEADLINES = dict(zip(TASKS, ("Macro-AUROC", "Dice", "Dice", "mAP", "Closeness"), strict=True))


@pytest.fixture(autouse=True)
def no_report():
    with mock.patch("iff_fcu_app.jobs.dispatch.refresh_report"), mock.patch("iff_fcu_app.api.refresh_report"):
        yield


def train(run, *settings):
    return here(api.train, out=run, overrides=settings)[0]


def unlearn(run, **keywords):
    return here(api.unlearn, run, insist=True, **keywords)[0]


class Trained:
    def __init__(self, folder, task):
        self.task, self.data, self.run = task, folder / "data", folder / "run"
        self.settings = [*write_study(self.data, task), *PLANTED, *FEW]
        with mock.patch("iff_fcu_app.jobs.dispatch.refresh_report"):
            self.summary = train(self.run, *self.settings)
        self.table = next(self.data.glob("labels.*"))

    def copy(self, folder):
        return shutil.copytree(self.run, folder / "run")

    def file(self, number):
        return next(self.data.glob(f"{number}.*"))


@pytest.fixture(scope="module", params=TASKS)
def it(request, tmp_path_factory, private_cache):
    return Trained(tmp_path_factory.mktemp(request.param), request.param)


def test_inspect_counts_the_images_that_have_each_class(it):
    found = api.inspect(overrides=it.settings, progress=False)
    assert found.images == COUNT and found.contact_sheet.exists() and not found.warnings
    if it.task in ("multilabel", "detection"):
        blocks = [block[0] for number in range(COUNT) for block in drawn(number)[2]]
        assert [sum(site.classes[name] for site in found.sites) for name in CLASSES] == [
            blocks.count(name) for name in CLASSES
        ]


def test_iff_fcu_removes_a_site_and_the_audit_has_every_probe_in_the_tasks_words(it, tmp_path):
    run = it.copy(tmp_path)
    summary = unlearn(run, site=GRAZ, overrides=["unlearn.alpha=auto"] * (it.task == "segmentation"))
    row = summary.rows[-1]
    assert summary.headline == HEADLINES[it.task] and row.accuracy is row.macro_f1 is None
    assert 0 <= row.score <= 100 and row.error_test == pytest.approx(100 - row.score)
    assert model_bytes(run) != model_bytes(it.run)
    checks = {check.name: check for check in summary.audit.checks}
    assert {"noise", "twins", "marker-margin", "score", "error-forget"} <= checks.keys()
    assert checks["score"].patients and summary.audit.verdict != "forgotten"
    page = api.report(run).read_text()
    assert f"{summary.headline} by site and class" in page and "acro-F1" not in page and "ccuracy" not in page
    assert "image/png" not in page


def test_a_retrain_without_a_patient_is_exact_and_a_purge_takes_their_targets(it, tmp_path):
    if it.task not in ("segmentation", "detection"):
        pytest.skip("These two stand for the others.")
    run = it.copy(tmp_path)
    trained = next(
        each for each in api.partition(run, progress=False) if (each.site, each.split) == (GRAZ, "train")
    )
    patient = int(trained.path.rpartition("/")[2].partition(".")[0]) // 2
    summary = unlearn(run, site=GRAZ, patients=[f"p{patient}"], method="retrain")
    assert summary.rows[-1].basis == "exact" and summary.sites[-1].train == 2

    def cached():
        return sum(file.stat().st_size for file in cache_folder().glob("*/targets"))

    before = cached()
    assert api.purge(run).leftovers == [] and api.verify(run).verified
    assert before - cached() >= 2 * (16 * 16 if it.task == "segmentation" else 300 * 5 * 4)
    assert not RunFolder(run).manifest().sites[GRAZ].cases
    assert GRAZ not in RunFolder(run).origin.result().evaluation
    assert MARY in RunFolder(run).origin.result().evaluation
    assert unlearn(run, site=MARY, method="finetune").forgotten == MARY


def test_a_class_takes_every_image_that_has_it(it, tmp_path):
    if it.task in ("own", "volumes"):
        pytest.skip("Every image has the one class, or the masks stand for these.")
    run = it.copy(tmp_path)
    summary = unlearn(run, classes=["dark"], method="auto")
    assert summary.shown.method == "ledger" and summary.rows[-1].accuracy_forgotten is not None
    removed = {each.path for each in api.partition(run, progress=False) if each.removed}
    assert removed == {str(it.file(n)) for n in range(COUNT) if "dark" in [block[0] for block in drawn(n)[2]]}


def test_compare_skips_a_method_of_another_task_with_the_reason(it, tmp_path):
    run = it.copy(tmp_path)
    with pytest.raises(InputError, match=r"puf is written for classification, but this run's task is \w+"):
        unlearn(run, site=GRAZ, method="puf")
    if it.task == "multilabel":
        table = here(api.compare, run, sites=[GRAZ], methods=["ledger", "puf"])[0]
        origin, retrain, ledger, puf = table.rows
        assert all(row.score and row.validation_score for row in (origin, retrain, ledger))
        assert ledger.deviation == pytest.approx(ledger.error_forget - retrain.error_forget)
        assert puf.status == "skipped" and "written for classification" in puf.note
        text = (run / "tables/compare.md").read_text()
        assert "| Macro-AUROC |" in text and "F1" not in text


def test_evaluate_predict_and_export_agree_with_the_training(it, tmp_path):
    run = it.copy(tmp_path)
    at_sites = here(api.evaluate, run)[0]
    low, high = at_sites.intervals[next(iter(at_sites.titles))]
    assert low <= at_sites.score <= high and at_sites.score == pytest.approx(
        it.summary.rows[0].score, abs=0.01
    )
    assert set(at_sites.sites) == set(CLINICS) and HEADLINES[it.task] in at_sites.page.read_text()

    tests = [
        int(each.path.rpartition("/")[2].partition(".")[0])
        for each in api.partition(run, progress=False)
        if each.split == "test"
    ]
    write_study(it.data, it.task, tests, "outside")
    outside = api.evaluate(run, next(it.data.glob("outside.*")), progress=False)
    assert (outside.images, outside.score) == (len(tests), pytest.approx(at_sites.score, abs=0.01))

    has_files = it.task not in ("multilabel", "own")
    (tmp_path / "out").mkdir(0o755)
    out = tmp_path / "out" if has_files else None
    (found,) = api.predict(run, it.file(0), out=out, overlays=has_files, progress=False)
    assert list(found.probabilities) == list(RunFolder(run).manifest().classes)
    if it.task == "segmentation":
        assert Image.open(found.mask).size == Image.open(out / "0_overlay.png").size == SIZE
    if it.task == "volumes":
        mask, image = nibabel.load(found.mask), nibabel.load(it.file(0))
        assert mask.shape == image.shape and np.array_equal(mask.affine, image.affine)
    if it.task == "detection":
        written = json.loads((out / "predictions.json").read_text())
        assert len(written["annotations"]) == len(found.boxes) and written["images"][0]["width"] == SIZE[0]
    if has_files:
        assert out.stat().st_mode & 0o055
        with pytest.raises(InputError, match="already"):
            api.predict(run, it.file(0), out=out, progress=False)

    record = api.export(run, out=tmp_path / "model.onnx", progress=False)
    assert record.difference < 1e-4 and "Mean of the classes" in record.card.read_text()


def test_real_sites_give_the_simulations_model(it, tmp_path):
    nodes = {}
    for position, site in enumerate(CLINICS):
        write_study(it.data, it.task, [n for n in range(COUNT) if n // 2 % 3 == position], f"site{position}")
        path = next(it.data.glob(f"site{position}.*"))
        nodes[site] = {"site": site, "data-path": str(path), "code-path": str(ROOT / "examples")}
    settings = [*it.settings, "data.path=/nowhere"]
    with connected_to(WatchedGrid(nodes)):
        api.train(out=tmp_path / "real", connection="ours", overrides=settings, progress=False)
    assert model_bytes(tmp_path / "real") == model_bytes(it.run)
    if it.task == "own":
        del nodes[GRAZ]["code-path"]
        with connected_to(WatchedGrid(nodes)), pytest.raises(api.IffFcuError, match="has not approved"):
            api.train(out=tmp_path / "other", connection="ours", overrides=settings, progress=False)


@pytest.mark.parametrize("task", ["multilabel", "segmentation"])
def test_the_exact_head_gives_the_bytes_of_a_run_that_never_had_the_site(task, tmp_path):
    settings = [*write_study(tmp_path / "data", task), *FROZEN, "data.image-size=32"]
    origin = train(tmp_path / "run", *settings)
    assert origin.rows[0].score > (70 if task == "multilabel" else 50)  # the backbone is random
    assert unlearn(tmp_path / "run", site=GRAZ).rows[-1].basis == "exact"
    assert api.verify(tmp_path / "run").identical
    write_study(tmp_path / "data", task, [n for n in range(COUNT) if n // 2 % 3])
    train(tmp_path / "without", *settings)
    assert (
        model_bytes(tmp_path / "run")
        == model_bytes(tmp_path / "without")
        != model_bytes(tmp_path / "run/origin")
    )
    assert api.export(tmp_path / "run", out=tmp_path / "model.onnx", progress=False).difference < 1e-4


def test_a_changed_mask_is_a_change_and_a_deleted_one_can_be_erased(tmp_path):
    train(run := tmp_path / "run", *write_study(data := tmp_path / "data", "segmentation"))
    Image.fromarray(np.ones(SIZE[::-1], np.uint8)).save(data / "2-truth.png")
    with pytest.raises(InputError, match="1 image with another file or label"):
        unlearn(run, site=GRAZ, method="finetune")
    with pytest.raises(InputError, match="has deleted or altered 1 of its images"):
        unlearn(run, classes=["dark"], method="finetune")
    here(api.train_more, run, to_round=3, accept_new_data=True, insist=True)
    for file in data.glob("[01]-truth.png"):
        file.unlink()
    summary = unlearn(run, site=GRAZ, patients=["p0"], method="retrain")
    assert summary.rows[-1].basis == "exact" and summary.sites[-1].removed


def test_an_own_method_declares_its_tasks_and_gets_masks_as_retain_labels(tmp_path, mine):
    train(run := tmp_path / "run", *write_study(tmp_path / "data", "segmentation"), "train.augment=[affine]")
    (tmp_path / "both.py").write_text(
        HEAD
        + """
class Client(TrainClient):
    def loss(self, model, images, labels):
        retained = self.retain_batch()
        self.to_server["shape"] = str(tuple(retained[1].shape))
        return super().loss(model, *retained) - super().loss(model, images, labels)

class Both(Method):
    client, needs, tasks = Client, ("leaving-site", "retain-data"), ("segmentation",)

    def forget(self, weights):
        weights = self.fit(weights, [self.leaving])[self.leaving]
        assert self.results_of(self.leaving)["shape"] == "(4, 16, 16)"
        return weights
"""
    )
    assert unlearn(run, site=GRAZ, method=f"{tmp_path}/both.py:Both").shown.method == "both:Both"


def test_a_run_whose_own_task_is_lost_can_still_be_purged(tmp_path):
    code = shutil.copy(ROOT / "examples/fraction.py", tmp_path / "lost_task.py")
    train(run := tmp_path / "run", *write_study(tmp_path / "data", "own"), f"data.task={code}:Fraction")
    unlearn(run, site=GRAZ, patients=["p0", "p3"], method="retrain")
    code.unlink()
    with mock.patch.dict("sys.modules") as modules:
        del modules["lost_task"]
        summary = api.purge(run)
        assert summary.leftovers == [] and summary.rows[-1].score is None and api.report(run).exists()


@pytest.mark.parametrize(
    ("task", "setting", "message"),
    [
        ("segmentation", "data.image-size=18", "multiples of 4"),
        ("segmentation", "model.name=resnet18", "gives no masks"),
        ("segmentation", "data.format=folder", "does not suit the task segmentation"),
        ("segmentation", "data.mask-values=[1]", "one value for each name"),
        ("multilabel", "model.name=unet", "is for segmentation"),
        ("multilabel", "data.task=regression", "or your own as FILE.py:CLASS"),
        ("multilabel", "data.masks=.", "set data.task=segmentation"),
        ("detection", "data.image-size=40", "multiple of 16"),
        ("detection", "data.task=classification", "set data.task=detection"),
        ("detection", "model.name=vit_tiny_patch16_224", "does not run|feature maps"),
        ("volumes", "train.augment=[affine]", "cannot be applied to volumes"),
        ("volumes", "train.augment=[transpose]", "equally long"),
        ("volumes", "data.volume-size=[1024,1024,1024]", "over the limit"),
        ("own", "data.classes=[]", "List them in data.classes"),
    ],
)
def test_settings_that_do_not_suit_the_task_are_refused_before_any_work(task, setting, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "run", *write_study(tmp_path / "data", task), setting)
    assert not (tmp_path / "run/manifest.json").exists()
