"""Each real data set passes through all four stages."""

import pytest

from iff_fcu_app import api
from tests.support.helpers import SHARED, do, here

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
