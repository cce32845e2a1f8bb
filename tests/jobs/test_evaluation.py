"""`evaluate` at the sites and on outside images, against `predict` and scikit-learn."""

import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import recall_score, roc_auc_score

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError
from tests.support.helpers import (
    CLINIC_CLASSES,
    CLINICS,
    LOCAL,
    do,
    edit,
    flags,
    here,
    noise,
    of_clinic,
    write_clinic,
)
from tests.support.study import GRAZ, MARY

pytestmark = pytest.mark.usefixtures("brief_audit")
SEXES = ("<b>f</b>", "M", "m", "")


def number_of(path):
    return int(str(path)[-6:-4])


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    table = write_clinic(folder / "clinic")
    header, *rows = table.read_text().splitlines()
    rows = [f"{row},{SEXES[n // 4 % 4]},{n}" for n, row in enumerate(rows)]
    table.write_text("\n".join([f"{header},sex,age", *reversed(rows)]))
    do("train", folder / "run", *of_clinic(table), "data.test-share=0.5", "audit.min-count=2")
    return folder / "run", table


@pytest.fixture
def run(hospital, tmp_path):
    return shutil.copytree(hospital[0], tmp_path / "run")


def expected(run, files):
    """The AUROC and the second class's sensitivity, from `predict`."""
    scores = np.array(
        [each.probabilities[CLINIC_CLASSES[1]] for each in api.predict(run, files, progress=False)]
    )
    labels = [number_of(file) // 2 % 2 for file in files]
    return pytest.approx(
        (100 * roc_auc_score(labels, scores), 100 * recall_score(labels, scores > 0.5)), abs=0.2
    )


def scores(figures):
    return figures.auroc, figures.classes[CLINIC_CLASSES[1]].sensitivity


def test_the_sites_figures_are_those_of_predict_and_they_send_no_single_answer(run):
    result, grid = here(api.evaluate, run, by=["sex", "Age=30,60"])
    test = [image for image in api.partition(run, progress=False) if image.split == "test"]
    assert scores(result) == expected(run, [image.path for image in test])
    assert (result.images, result.patients, result.before, list(result.sites)) == (
        len(test),
        len(test) / 2,
        None,
        list(CLINICS),
    )
    assert scores(result.sites[MARY]) == expected(run, [image.path for image in test if image.site == MARY])
    assert list(result.subgroups["sex"]) == ["<b>f</b>", "m", "not given"]
    assert list(result.subgroups["Age"]) == ["under 30", "30 to under 60", "60 or more"]
    men = [image.path for image in test if number_of(image.path) // 4 % 4 in (1, 2)]
    assert scores(result.subgroups["sex"]["m"]) == expected(run, men)
    assert result.subgroups["Age"]["60 or more"].images == sum(number_of(image.path) >= 60 for image in test)
    page = result.page.read_text()
    assert 'id="roc"' in page and 'id="reliability"' in page and "&lt;b&gt;f" in page and "<b>" not in page
    assert not any(each.reply.content.array_records for each in grid.exchanges) and api.verify(run)


def test_a_request_is_shown_beside_the_model_before_it_until_a_purge(run, command, hospital):
    here(api.unlearn, run, site=GRAZ, method="retrain", insist=True)
    status, out, _ = command("evaluate", run, "--json", *flags(LOCAL))
    found = json.loads(out)
    test = [
        each.path for each in api.partition(run, progress=False) if each.split == "test" and not each.removed
    ]
    assert status == 0 and found["request"] == 1 and GRAZ not in found["sites"]
    assert (found["auroc"], found["before"]["auroc"]) == pytest.approx(
        [expected(each, test).expected[0] for each in (run, hospital[0])], abs=0.2
    )
    assert "Before request 1" in (run / "evaluation.html").read_text()
    api.purge(run)
    assert not list(run.glob("evaluation*"))
    status, out, _ = command("evaluate", run, *flags(LOCAL))
    assert status == 0 and "AUROC" in out and "Before" not in out


def test_an_outside_table_may_have_its_own_columns_and_names(run, tmp_path):
    files = [noise(tmp_path / "outside" / f"{n:02}.png", 1000 + n) for n in range(40)]
    rows = [f"{n:02},{n // 2 % 2},{'XY'[n // 20]},q{n // 2},{n % 2}" for n in range(40)]
    (table := tmp_path / "other.csv").write_text("\n".join(["id,dx,site,group,view", *rows]))
    reading = ["data.path-column=id", "data.label-column=dx", f"data.images={tmp_path / 'outside'}"]
    with pytest.raises(InputError, match=r"labels \(0, 1\) that are not among the model's classes"):
        api.evaluate(run, table, overrides=reading, progress=False)
    reading.append(f"data.label-map={{0={CLINIC_CLASSES[0]},1={CLINIC_CLASSES[1]}}}")
    result = api.evaluate(
        run, table, by="view", overrides=reading, out=tmp_path / "page.html", progress=False
    )
    assert scores(result) == expected(run, files) and (result.patients, result.warnings) == (20, [])
    assert scores(result.sites["Y"]) == expected(run, files[20:])
    assert scores(result.subgroups["view"]["1"]) == expected(run, files[1::2])
    assert "other.csv" in (tmp_path / "page.html").read_text()


def test_the_runs_own_images_are_no_outside_test(run, hospital):
    assert (
        "90 of these pictures are among the run's own"
        in api.evaluate(run, hospital[1], progress=False).warnings[0]
    )


@pytest.mark.parametrize(
    ("column", "words"),
    [
        ("group", "names files or patients"),
        ("age", "age=40,60"),
        ("sex=3", "has text"),
        ("age=a", "Cannot read"),
        ("height", "height"),
    ],
)
def test_a_column_that_cannot_form_subgroups_is_refused(run, column, words):
    with pytest.raises(InputError, match=words):
        here(api.evaluate, run, by=column)
    assert not list(run.glob("evaluation*"))


def test_a_real_site_chooses_the_columns_that_it_shares(hospital, tmp_path):
    rows, nodes = hospital[1].read_text().splitlines(), {}
    for site in CLINICS:
        (table := hospital[1].with_name(f"{site}.csv")).write_text(
            "\n".join([rows[0], *(r for r in rows if site in r)])
        )
        nodes[site] = {"site": site, "data-path": str(table), "share-columns": "sex"}
    settings = ("data.format=table", "compute.connection=real")
    do("train", run := tmp_path / "real", *settings, nodes=nodes)
    with pytest.raises(InputError, match="does not share the column 'age'"):
        do("evaluate", run, *settings, 'evaluate.by=["age=50"]', nodes=nodes)
    do("evaluate", run, *settings, "evaluate.by=[Sex]", nodes=nodes)
    found = json.loads((run / "evaluation.json").read_text())
    assert sum(each["images"] for each in found["subgroups"]["Sex"].values()) == found["images"] > 0


def test_the_runs_own_map_neither_spoils_outside_labels_nor_hides_what_it_catches(tmp_path):
    table = write_clinic(tmp_path / "clinic")
    do(
        "train",
        run := tmp_path / "run",
        *of_clinic(table),
        f"data.label-map={{{CLINIC_CLASSES[1]}=sick,*=well}}",
    )
    for n in range(24):
        noise(tmp_path / "outside" / "XY"[n // 12] / ("sick", "well")[n % 2] / f"{n}.png", 1000 + n)
    result = api.evaluate(run, tmp_path / "outside", progress=False)
    assert (list(result.sites), result.classes["sick"].images) == (["X", "Y"], 12)
    rows = [f"{file},{file.parent.name}" for file in tmp_path.glob("outside/*/*/*")]
    (other := tmp_path / "other.csv").write_text("\n".join(["path,label", *rows]))
    assert api.evaluate(run, other, progress=False).classes["sick"].images == 12
    edit(other, lambda text: text.replace(",sick", ",Melanoma"))
    assert any(
        "for well: 'Melanoma', 'well'" in each for each in api.evaluate(run, other, progress=False).warnings
    )
