"""Runs with a frozen backbone: their training, their exact removals, and `verify`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.frozen import BIAS, HEAD, WEIGHT
from iff_fcu_app.core.store.files import read_weights, write_weights
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.cache import CACHE_VARIABLE
from iff_fcu_app.ml.embedder import Embedder
from tests.support.grid import WatchedGrid
from tests.support.helpers import connected_to, edit, here, manual_code, model_bytes, noise, snapshot
from tests.support.records import sign_again

SITES, CLASSES = ("Graz", "Leeds", "Linz", "Wien"), ("a", "b", "c")
STUDY = """
[data]
format = "table"
path = "labels.csv"
classes = ["a", "b", "c"]
image-size = 8

[sites]
split = "column"

[model]
freeze = true
layers = ["layer1"]
random-features = 40

[train]
strategy = "ridge"
balance = 0.5
"""


@pytest.fixture(autouse=True)
def without_reports():
    with mock.patch("iff_fcu_app.jobs.dispatch.refresh_report"):  # which takes a second each time
        yield


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Each site has 15 patients with two images each. Only Graz has the class c, and Wien has only a."""
    root, rows = tmp_path_factory.mktemp("images"), []
    for number in range(120):
        patient = number // 2
        site, place = SITES[patient % 4], patient // 4
        label = CLASSES[place % {"Graz": 3, "Wien": 1}.get(site, 2)]
        split = ("train", "train", "validation", "train", "test")[place // 3]
        rows.append([str(noise(root / f"{number:03}.png", number)), label, site, f"p{patient}", split])
    return pd.DataFrame(rows, columns=["path", "label", "site", "group", "split"])


def write_study(folder, table):
    folder.mkdir(exist_ok=True)
    table.to_csv(folder / "labels.csv", index=False)
    (folder / "study.toml").write_text(STUDY)
    return folder / "study.toml"


def train(folder, table, *overrides):
    return here(api.train, write_study(folder, table), out=folder / "run", overrides=overrides)[0].run


@pytest.fixture(scope="module")
def solved(table, tmp_path_factory):
    return train(tmp_path_factory.mktemp("solved"), table)


@pytest.fixture
def run(solved, tmp_path):
    return shutil.copytree(solved, tmp_path / "run")


def never_had(folder, table, *overrides):
    """The model of a new run on `table`, which shares no cached feature with any other run."""
    with mock.patch.dict("os.environ", {CACHE_VARIABLE: str(folder / "cache")}):
        return model_bytes(train(folder, table, *overrides))


def draw_request(table, kind, random, folder):
    """Return the arguments of a request, and the table without what it removes."""
    site = str(random.choice(table.site.unique()))
    own = table[table.site == site]
    if kind == "classes" and own.label.nunique() > 1:
        label = str(random.choice(own.label.unique()))
        return {"site": site, "classes": label}, table.drop(own.index[own.label == label])
    if kind == "site":
        return {"site": site}, table.drop(own.index)
    if kind == "images":
        chosen = own.sample(3, random_state=random)
        (folder / "images.txt").write_text("\n".join(chosen.path))
        return {"site": site, "images": folder / "images.txt"}, table.drop(chosen.index)
    patient = str(random.choice(own.group.unique()))
    return {"site": site, "patients": patient}, table.drop(own.index[own.group == patient])


@pytest.mark.parametrize("seed", range(3))
def test_after_any_requests_the_weights_are_those_of_a_run_that_never_had_the_data(
    run, table, tmp_path, seed
):
    random = np.random.default_rng(seed)
    for step, kind in enumerate(random.permutation(["site", "patients", "images", "classes", "site"])):
        arguments, table = draw_request(table, kind, random, tmp_path)
        summary, _ = here(api.unlearn, run, insist=True, **arguments)
        assert model_bytes(run) == never_had(tmp_path / str(step), table), arguments
        assert summary.rows[-1].basis == "exact" and api.verify(run).identical
        assert len(list(run.glob("sums/*"))) == table.site.nunique()
        if random.random() < 0.3:
            api.purge(run)


def test_a_validation_patient_leaves_the_temperature_too(run, table, tmp_path):
    patient = table[(table.split == "validation") & (table.site == "Leeds")].group.iloc[0]
    before = RunFolder(run).origin.head_record().sites["Leeds"]
    here(api.unlearn, run, site="Leeds", patients=patient)
    after = RunFolder(run).latest().checkpoint.head_record().sites["Leeds"]
    assert after.validation.images == before.validation.images - 2
    assert model_bytes(run) == never_had(tmp_path / "new", table[table.group != patient])


def test_a_site_that_has_gone_takes_its_class_with_it_and_nobody_sends_sums_or_gets_the_backbone(
    table, tmp_path
):
    run = train(tmp_path, table)
    rest = table[table.site != "Graz"]
    write_study(tmp_path, rest)
    with mock.patch.object(Embedder, "__call__", side_effect=AssertionError("computed again")):
        summary, grid = here(api.unlearn, run, site="Graz", method="auto")
    assert (summary.shown.method, summary.shown.basis, summary.audit.verdict) == (
        "exact",
        "exact",
        "forgotten",
    )
    assert json.loads(summary.shown.record.read_text())["basis"] == "exact"
    assert not [each for each in grid.exchanges if each.kind == "train"]
    assert {name for each in grid.exchanges for model in each.arrays.values() for name in model} == set(HEAD)
    assert all(each.probabilities["c"] == 0 for each in api.predict(run, table.path, progress=False))

    # A run that has never heard of the class has the same weights, without that class's row.
    never_had(tmp_path / "new", rest, "data.classes=[a,b]")
    weights, expected = (RunFolder(folder).current_model() for folder in (run, tmp_path / "new" / "run"))
    assert all(
        np.array_equal(array[:2] if name in HEAD else array, expected[name])
        for name, array in weights.items()
    )


def test_only_a_parts_own_site_sends_sums_and_no_feature_is_computed_again(run):
    with mock.patch.object(Embedder, "__call__", side_effect=AssertionError("computed again")):
        _, grid = here(api.unlearn, run, site="Graz", patients="p0")
    assert [each.site for each in grid.exchanges if each.kind == "train"] == ["site-1"]


def test_retrain_and_the_audits_references_give_the_same_bytes_as_exact(run):
    here(api.unlearn, run, site="Leeds")
    exact = model_bytes(run)
    summary, _ = here(api.audit, run, retrains=3)
    assert summary.audit.verdict == "forgotten" and summary.rows[-1].deviation == 0
    assert [model_bytes(folder) for folder in run.glob("retrains/*/?")] == [exact] * 3
    _, grid = here(api.unlearn, run, site="Leeds", method="retrain")
    assert model_bytes(run) == exact and api.verify(run)
    assert len([each for each in grid.exchanges if each.kind == "train"]) == 3


def test_a_comparison_tries_what_suits_the_run(run):
    with mock.patch("iff_fcu_app.jobs.comparison_files.write_report"):
        rows = here(api.compare, run, sites="Leeds", seeds=[0, 1])[0].rows
        assert [(row.model, row.basis) for row in rows[2:]] == [("exact", "exact"), ("retrain", "exact")]
        skipped = here(api.compare, run, sites="Leeds", methods=["ffmu", "ledger"])[0].rows[-2:]
    assert all(row.status == "skipped" and "frozen" in row.note for row in skipped) and len(skipped) == 2


def test_copies_at_another_site_make_the_removal_approximate(table, tmp_path):
    copy = table[table.site == "Graz"].iloc[:1].assign(site="Linz", group="other")
    copy["path"] = str(shutil.copy(copy.path.iloc[0], tmp_path / "copy.png"))
    summary, _ = here(api.unlearn, train(tmp_path, pd.concat([table, copy])), site="Graz")
    assert (summary.shown.basis, summary.audit.verdict) == ("approximate", "inconclusive")
    assert "may still hold Graz" in api.verify(summary.run).failure


def test_real_sites_give_the_simulations_bytes_and_get_the_backbone_once(run, table, tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    for site, own in table.groupby("site"):
        own.to_csv(tmp_path / f"{site}.csv", index=False)
    nodes = {site: {"site": site, "data-path": str(tmp_path / f"{site}.csv")} for site in SITES}
    real = tmp_path / "real"
    with connected_to(WatchedGrid(nodes)) as grid:
        api.train(write_study(tmp_path, table), out=real, connection="c", progress=False)
        assert model_bytes(real) == model_bytes(run)
        api.unlearn(real, site="Linz", patients="p2", progress=False)
        grid.offline.add("Leeds")
        api.unlearn(real, site="Leeds", progress=False, overrides=["compute.reconnect=0"])
    assert sorted(each.site for each in grid.exchanges if "probe" in each.arrays.get("model", ())) == list(
        SITES
    )
    assert model_bytes(real) == never_had(
        tmp_path / "new", table[(table.site != "Leeds") & (table.group != "p2")]
    )


def test_features_come_in_steps_with_progress_and_an_interrupted_training_resumes(
    run, table, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr("strategies.frozen_features.SIMULATED_SECONDS", 1e-9)
    study = write_study(tmp_path, table)

    def fail_late(exchange):
        return (
            None
            if exchange.client == "RidgeClient" and exchange.config.get("done", 0) > 20
            else exchange.reply
        )

    with pytest.raises(JobError):
        here(api.train, study, out=tmp_path / "new", tamper=fail_late, progress=True)
    assert "Computing features 0/120" in capsys.readouterr().err
    with mock.patch.object(Embedder, "__call__", side_effect=AssertionError("computed again")):
        here(api.train, study, out=tmp_path / "new")
    assert model_bytes(tmp_path / "new") == model_bytes(run)


def test_a_lost_cache_and_damaged_sums_are_made_again(run, table, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    flip_a_bit(sums_file(run, "Linz"))
    here(api.unlearn, run, site="Leeds", progress=True)
    assert "is damaged. So Linz is asked for its sums again" in " ".join(capsys.readouterr().err.split())
    assert model_bytes(run) == never_had(tmp_path / "new", table[table.site != "Leeds"]) and api.verify(run)


def sums_file(run, site):
    return (
        run
        / "sums"
        / f"{RunFolder(run).timeline().latest_model().head_record().sites[site].sums}.safetensors"
    )


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def change(file, name, factor):
    weights = read_weights(file)
    write_weights(file, weights | {name: weights[name] * np.float32(factor)})


def change_record(run, change_sites):
    file = run / "requests" / "0001" / "head.json"
    record = json.loads(file.read_text())
    change_sites(record["sites"], json.loads((run / "origin" / "head.json").read_text())["sites"])
    file.write_text(json.dumps(record))


def bring_back_old_sums(run, solved):
    """The site's sums from before its patient left are passed off as those from afterwards."""
    shutil.copytree(solved / "sums", run / "sums", dirs_exist_ok=True)
    change_record(run, lambda now, before: now["Graz"].update(sums=before["Graz"]["sums"]))


FORGERIES = {
    "is damaged": lambda run, _: flip_a_bit(sums_file(run, "Linz")),
    "is missing": lambda run, _: sums_file(run, "Linz").unlink(),
    "The head in model": lambda run, solved: shutil.copy(solved / "model.safetensors", run),
    "The head in model.safetensors": lambda run, _: change(run / "model.safetensors", WEIGHT, 1.00001),
    "The head in model.safetensors is": lambda run, _: change(run / "model.safetensors", BIAS, np.nan),
    "The backbone in model": lambda run, _: change(run / "model.safetensors", "backbone.conv1.weight", 1.001),
    "is not the backbone": lambda run, _: change(run / "initial.safetensors", "projection", 2),
    "remaining data of Graz": lambda run, _: change_record(run, lambda now, before: now.update(before)),
    "remaining data of Wien": lambda run, _: change_record(run, lambda now, _: now.pop("Wien")),
    "classes in model.json": lambda run, _: edit(run / "model.json", lambda text: text.replace('"a"', '"z"')),
    "from other data": bring_back_old_sums,
}


def test_verify_confirms_the_model_and_exits_1_for_any_forgery(run, solved, tmp_path, command):
    assert api.verify(run).identical
    here(api.unlearn, run, site="Graz", patients="p0")
    before = snapshot(run)
    status, out, _ = command("verify", run)
    assert status == 0 and "bit for bit" in out and "Graz (part 1). The removed sums are deleted" in out
    assert snapshot(run) == before
    for number, (message, forge) in enumerate(FORGERIES.items()):
        forge(forged := shutil.copytree(run, tmp_path / str(number)), solved)
        assert not api.verify(forged)
        sign_again(forged)
        status, out, _ = command("verify", forged, "--json")
        assert status == 1 and message in json.loads(out)["failure"], message


def test_verify_allows_for_the_rounding_of_another_cpu_and_says_so(run):
    weights = read_weights(run / "model.safetensors")
    write_weights(run / "model.safetensors", weights | {WEIGHT: np.nextafter(weights[WEIGHT], np.float32(9))})
    assert not api.verify(run)
    sign_again(run)
    result = api.verify(run)
    assert result.verified and not result.identical


def test_status_says_whether_the_removed_sums_are_gone_and_purge_deletes_them(run, command):
    removed = sums_file(run, "Leeds")
    with mock.patch.object(RunFolder, "drop_old_sums"):  # as if the job had died just before
        here(api.unlearn, run, site="Leeds")
    assert "are still stored" in command("status", run)[1] and api.verify(run).removed_sums == [removed]
    assert [file.path for file in api.status(run).leftovers if file.kind == "sums"] == [removed]
    assert api.purge(run).removed_sums == "deleted" and not removed.exists()
    assert "removed data are deleted" in command("status", run)[1] and api.verify(run)


def test_a_purge_deletes_the_removed_images_features(table, tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    run = train(tmp_path, table)
    here(api.unlearn, run, site="Leeds")
    here(api.unlearn, run, site="Graz", patients="p0")
    api.purge(run)
    keys = np.concatenate([np.fromfile(file, "V16") for file in tmp_path.glob("cache/*/features-*.keys")])
    assert len(keys) == 120 - 30 - 2
    assert list(run.rglob("head.json")) == [run / "requests" / "0002" / "head.json"]


def test_a_withheld_model_keeps_the_old_sums_and_its_own_until_the_operator_insists(run):
    here(api.unlearn, run, site="Leeds")
    with mock.patch("iff_fcu_app.jobs.promotion.collapse", return_value="It fell."):
        with pytest.raises(JobError, match="no method does better"):
            here(api.unlearn, run, site="Graz", patients="p0")
        assert "Graz (part 1) has not been served" in api.verify(run).failure
        assert api.status(run).removed_sums == "deleted" and len(list(run.glob("sums/*"))) == 4
        here(api.unlearn, run, site="Graz", patients="p0", insist=True)
    assert api.verify(run).removed == ["Leeds", "Graz (part 1)"] and len(list(run.glob("sums/*"))) == 3


OWN = """
import torch
from torch import nn

def build(num_classes):
    model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(216, num_classes))
    nn.init.normal_(model[0].weight, generator=torch.Generator().manual_seed(1))
    return model
"""


def test_the_run_keeps_its_own_backbones_weights_and_refuses_other_code(table, tmp_path):
    (tmp_path / "own_frozen.py").write_text(OWN)
    own = ("model.name=own_frozen:build", f"model.path={tmp_path}", "model.layers=[]")
    run = train(tmp_path, table, *own)
    expected = never_had(tmp_path / "new", table[table.group != "p0"], *own)

    def rewrite(old, new):
        edit(tmp_path / "own_frozen.py", lambda text: text.replace(old, new))
        del sys.modules["own_frozen"]

    rewrite("manual_seed(1)", "manual_seed(22)")
    with mock.patch.dict("os.environ", {CACHE_VARIABLE: str(tmp_path / "empty")}):
        here(api.unlearn, run, site="Graz", patients="p0")
    assert model_bytes(run) == expected
    rewrite("ReLU()", "Sigmoid()")
    before = snapshot(run)
    for call in (lambda: here(api.unlearn, run, site="Linz"), lambda: api.predict(run, table.path[0])):
        with pytest.raises(InputError, match="no longer gives the features"):
            call()
    assert snapshot(run) == before


def test_changed_frozen_weights_stop_a_request_before_it_is_recorded(run):
    change(run / "initial.safetensors", "backbone.conv1.weight", 1.001)
    sign_again(run)
    with pytest.raises(InputError, match="is not the backbone"):
        here(api.unlearn, run, site="Linz")
    assert not (run / "requests").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train digits --out new --set model.freeze=true", "Add --set train.strategy=ridge"),
        ("train digits --out new --set train.strategy=ridge", "Add --set model.freeze=true"),
        ("train digits --out new --set model.random-features=9", "are for a frozen backbone"),
        ("train digits-exact --out new --set model.checkpoint=a.pt", "cannot be a frozen backbone"),
        ("train digits-exact --out new --set compute.quorum=2", "needs every site"),
        ("train digits-exact --out new --set options.ridge.penalty=0", "above 0"),
        ("train digits-exact --out new --set model.layers=[layer_1]", "Did you mean 'layer1'"),
        ("run digits --set unlearn.method=exact", "exact needs a run with model.freeze=true"),
        ("unlearn run --site Graz --method iff-fcu", "Choose the method exact"),
        ("unlearn run --site Graz --method scratch", "Choose the method exact"),
        ("unlearn run --site Graz --set options.ridge.penalty=5", "cannot change"),
        ("train-more run --to-round 5", "further rounds would change nothing"),
    ],
)
def test_what_contradicts_a_frozen_backbone_is_refused(run, command, words, message):
    status, _, errors = command(*words.split())
    assert status == 2 and message in errors and not Path("new").exists()


def test_verify_checks_only_the_chain_of_a_trained_network(origin, command):
    status, out, _ = command("verify", origin)
    assert status == 0 and "chain" in out and "sums" not in out


def test_canaries_and_markers_are_off_unless_they_are_asked_for(tmp_path):
    small = ("data.max-images=400", "sites.count=2", "sites.split=iid", "model.random-features=300")
    plain = here(api.train, "digits-exact", out=tmp_path / "plain", overrides=small)[0].run
    manifest = RunFolder(plain).manifest()
    assert not (manifest.markers or manifest.settings.canaries.planted)

    planted = (*small, "canary.noise=0.5", "canary.twins=0.4", "marker.sites=[site-1]")
    summary, _ = here(api.run, "digits-exact", out=tmp_path / "planted", overrides=planted)
    checks = {check.name: check for check in summary.audit.checks}
    assert checks["marker"].before > checks["marker"].candidate + 20
    assert abs(checks["twins"].candidate) < 3 and abs(checks["noise"].candidate) < 3


def test_the_manuals_programs_give_the_probabilities_of_predict(run, table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("mine", "exact"):
        shutil.copytree(run, tmp_path / "runs" / name)
    shutil.copy(table.path[0], "image.png")
    expected = pytest.approx(api.predict(run, "image.png", progress=False)[0].probabilities, abs=1e-5)
    exec(manual_code("models")[-1], with_package := {})
    assert with_package["probabilities"] == expected

    blocked = "import sys; sys.modules['iff_fcu_app'] = None"
    program = "\n".join([blocked, manual_code("exact")[-1], "print(json.dumps(probabilities))"])
    assert json.loads(subprocess.check_output([sys.executable, "-c", program])) == expected
