"""Each real data set passes through all four stages."""

import re

import pytest

from iff_fcu_app import api
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support.helpers import ROOT, SHARED, do, here, manual_code, noise

SETS = {
    "isic2018": (10_015, "isic2018", "sites.split=column", "unlearn.site=rosendahl"),
    "isic2018-full-size": (21, "isic2018", "sites.split=iid"),
    "rsna-ich": (60, "rsna-ich"),
    "rsna-ich-slices": (3689, "folder"),
    "breastmnist.npz": (780, "medmnist"),
}


@pytest.mark.parametrize("name", SETS)
def test_a_real_set_passes_through_run(tmp_path, name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/data/{name}")
    images, kind, *more = SETS[name]
    data = (f"data.format={kind}", f"data.path={SHARED / name}", "data.max-images=0", "sites.min-size=2")
    more.append("unlearn.insist=true")  # four steps leave a model near guessing, so it can collapse by chance
    do("run", tmp_path, *data, *more, nodes=4 if name == "isic2018" else 3, report=True)
    summary = api.status(tmp_path)
    assert sum(site.train + site.validation + site.test for site in summary.sites) == images
    assert summary.forgotten == ("rosendahl" if name == "isic2018" else "site-1")


# For each preset, its classes or their number, and the paths of its data.
OF_TASKS = {
    "ham10000-masks-cpu": (
        ["lesion"],
        {"path": "isic2018", "masks": "ham10000-masks/HAM10000_segmentations_lesion_tschandl"},
    ),
    "nih-cpu": (
        14,
        {"path": "nih-chestxray14/Data_Entry_2017_v2020.csv", "images": "nih-chestxray14/images"},
    ),
    "hippocampus-cpu": (["Anterior", "Posterior"], {"path": "msd-hippocampus/Task04_Hippocampus"}),
    "bccd-cpu": (["Platelets", "RBC", "WBC"], {"path": "bccd/BCCD"}),
}


@pytest.mark.parametrize("preset", OF_TASKS)
def test_each_tasks_preset_reads_its_real_data_and_trains(tmp_path, preset):
    classes, paths = OF_TASKS[preset]
    if not all((SHARED / path).exists() for path in paths.values()):
        pytest.skip(f"needs ../shared/data/{paths['path']}")
    overrides = [f"data.{key}={SHARED / path}" for key, path in paths.items()]
    overrides += ["data.max-images=120", "sites.count=2", "sites.split=iid", "model.pretrained=false"]
    overrides += ["train.rounds=1", "train.local-steps=1", "train.batch-size=4"]
    summary, _ = here(api.train, preset, out=tmp_path, overrides=overrides)
    found = list(RunFolder(tmp_path).manifest().classes)
    assert classes in (found, len(found)) and 0 <= summary.rows[0].score <= 100


def test_a_pretrained_frozen_backbone_passes_through_run(tmp_path):
    if not (SHARED / "rsna-ich").exists():
        pytest.skip("needs ../shared/data/rsna-ich")
    overrides = [
        f"data.path={SHARED / 'rsna-ich'}",
        "sites.count=3",
        "sites.split=iid",
        "unlearn.insist=true",
    ]
    try:
        summary, _ = here(api.run, "rsna-ich-exact-cpu", out=tmp_path, overrides=overrides)
    except api.InputError as error:
        if "Hugging Face" not in str(error):
            raise
        pytest.skip("needs DINOv2 from the Hugging Face Hub")
    assert summary.shown.basis == "exact" and api.verify(tmp_path).identical
    assert summary.rows[-1].error_retain < 10 and "Basis: exact" in summary.report.read_text()


def test_nihs_official_table_goes_from_inspect_to_export_as_the_manual_says(tmp_path, command):
    if not (SHARED / "nih-chestxray14").exists():
        pytest.skip("needs ../shared/data/nih-chestxray14")
    for name in ("Data_Entry_2017_v2020.csv", "images"):
        (tmp_path / name).symlink_to(SHARED / "nih-chestxray14" / name)
    (tmp_path / "study.toml").write_text(
        re.findall(r"```toml\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.S)[1]
    )
    found = api.inspect("study.toml", progress=False)
    assert (found.images, found.classes, found.warnings) == (1468, ["effusion", "normal"], [])
    here(api.train, "study.toml", out="run", overrides=["train.rounds=1", "train.local-steps=2"])
    assert list(here(api.evaluate, "run", by="Patient Gender")[0].subgroups["Patient Gender"]) == ["f", "m"]
    assert command("export", "run", "--out", "model.onnx")[0] == 0
    noise(tmp_path / "image.png", 0)
    exec(manual_code("evaluation")[0], scope := {})
    expected = list(api.predict("run", "image.png", progress=False)[0].probabilities.values())
    assert scope["probabilities"][0] == pytest.approx(expected, abs=1e-4)
