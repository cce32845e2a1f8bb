"""Sites that only validate or test, and requests that leave no validation image."""

import shutil

import pytest

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support.helpers import EQUIPPED, do, here, model_bytes, noise

pytestmark = pytest.mark.usefixtures("brief_audit")
SPLIT_OF = {"A": "train", "B": "train", "C": "validation", "D": "test", "E": "train"}
TRAINING_NODES = {"site-1", "site-2", "site-5"}  # the grid names its nodes by their places
FROZEN = ("model.freeze=true", "train.strategy=ridge")


def study(folder, split_of=lambda site, n: SPLIT_OF[site], sites="ABCDE"):
    rows = [
        f"{noise(folder / f'{site}{n}.png', [ord(site), n])},{n % 2},{site},{split_of(site, n)},{site}{n}"
        for site in sites
        for n in range(16)
    ]
    (folder / "labels.csv").write_text("\n".join(["path,label,site,split,group", *rows]))
    return (
        "data.format=table",
        f"data.path={folder / 'labels.csv'}",
        "sites.split=column",
        f"sites.count={len(sites)}",
    )


@pytest.fixture(scope="module")
def external(tmp_path_factory):
    folder = tmp_path_factory.mktemp("external")
    settings = (*study(folder), "marker.sites=[*]", "train.weighting=equal")
    return folder / "run", settings, do("train", folder / "run", *settings)


def test_they_score_every_model_and_change_none(external, tmp_path):
    run, settings, grid = external
    assert {each.site for each in grid.exchanges if each.kind == "train"} == TRAINING_NODES
    assert all("validation_accuracy_before" in entry for entry in RunFolder(run).origin.log())
    assert api.status(run).rows[0].accuracy is not None
    # The same images, held out at a site that trains.
    text = (table := run.with_name("labels.csv")).read_text().replace(",C,", ",E,").replace(",D,", ",E,")
    (joined := table.with_name("joined.csv")).write_text(text)
    plain = ("marker.sites=[]", "train.weighting=equal")
    do("train", tmp_path / "apart", *settings, *plain)
    do("train", tmp_path / "joined", *settings, *plain, f"data.path={joined}", "sites.count=3")
    assert model_bytes(tmp_path / "apart") == model_bytes(tmp_path / "joined")


@pytest.mark.parametrize(
    "method", ["ledger", "iff-fcu", "retrain", "federaser", "upga", "puf", "fedosd", "mode"]
)
def test_a_training_site_can_leave_beside_them(external, tmp_path, method):
    run = shutil.copytree(external[0], tmp_path / "run")
    options = [each for each in EQUIPPED if each.startswith("options.")]
    summary, grid = here(
        api.unlearn, run, site="A", method=method, insist=True, overrides=[*options, "recover.rounds=auto"]
    )
    assert summary.requests[0].state == "served" and summary.rows[-1].accuracy is not None
    assert {each.site for each in grid.exchanges if each.kind == "train"} <= TRAINING_NODES


def test_such_a_site_or_its_patient_leaves_without_a_method_and_the_ledger_stays_open(external, tmp_path):
    run = shutil.copytree(external[0], tmp_path / "run")
    here(api.unlearn, run, site="D", patients="D1")
    summary, _ = here(api.unlearn, run, site="C")
    assert model_bytes(run) == model_bytes(external[0]) and {each.basis for each in summary.requests} == {
        "exact"
    }
    here(api.train_more, run, to_round=3, insist=True)
    assert here(api.unlearn, run, site="A", method="auto", insist=True)[0].requests[-1].method == "ledger"
    with pytest.raises(InputError, match="last sites with training images"):
        here(api.unlearn, run, site=["B", "E"], method="retrain")


def test_they_calibrate_a_solved_head(tmp_path):
    do("train", run := tmp_path / "run", *study(tmp_path), *FROZEN)
    here(api.unlearn, run, site="A", insist=True)
    assert (
        api.verify(run)
        and RunFolder(run).latest().checkpoint.head_record().sites["C"].validation.images == 16
    )


def test_a_collapse_is_caught_on_training_images_if_no_validation_image_remains(mine, tmp_path):
    mine("""
from iff_fcu_app.extend import Method

class Mine(Method):
    recalibrates = False

    def forget(self, weights):
        return self.with_vector(weights, 0 * self.vector(weights))
""")
    settings = study(
        tmp_path, lambda site, n: {"A0": "validation", "A1": "test"}.get(f"{site}{n}", "train"), "AB"
    )
    do("train", run := tmp_path / "run", *settings, "train.local-steps=30", "train.learning-rate=0.003")
    with pytest.raises(JobError, match="remaining sites' training images fell"):
        here(api.unlearn, run, site="A", method="mine:Mine", overrides=["recover.rounds=0"])
    assert model_bytes(run) == model_bytes(run / "origin")
