"""A patient, a list of images or a class leaves a site that stays."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clients.site import SiteClient
from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.messages import unpack_call
from iff_fcu_app.core.sites import ForgetSet
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.format_1_parts import as_first_trained
from iff_fcu_app.data.sites import Site, Split
from iff_fcu_app.jobs.planning.run_settings import request_settings
from tests.support import plain
from tests.support.helpers import (
    CLINICS,
    EQUIPPED,
    assign,
    do,
    edit,
    here,
    model_bytes,
    of_clinic,
    open_sites,
    snapshot,
    tiny,
    with_rows,
)
from tests.support.study import GRAZ, PART, pixels_of


def test_retraining_without_a_class_is_fedavg_on_the_other_images(trained):
    do("unlearn", trained, "unlearn.classes=[3,4]", "unlearn.method=retrain")
    first, *others = open_sites(tiny())
    kept = ~np.isin(first.train.labels, [3, 4])
    rest = Site(
        first.name,
        (),
        {"train": Split(first.train.images[kept], labels := first.train.labels[kept], None, labels)},
        None,
        b"",
    )
    assert 0 < kept.sum() < len(kept)
    plain.assert_same_model(trained, plain.fedavg(trained, tiny(), [rest, *others]))

    summary, origin = api.status(trained), plain.load(trained, "origin/model.safetensors")
    assert [(site.name, site.train, site.removed) for site in summary.sites[::3]] == [
        ("site-1", kept.sum(), False),
        ("site-1 (part 1)", (~kept).sum(), True),
    ]
    answers = origin.eval()(plain.normalise(trained, first.train.images[~kept])).argmax(1).numpy()
    assert summary.rows[0].error_forget == pytest.approx(100 * np.mean(answers != first.train.labels[~kept]))
    assert summary.requests[0].part == "the class 3, the class 4"


def test_a_patient_never_returns_and_is_named_nowhere(study, seen):
    patient, removed = f"P{study.trained}", study.pixels(study.trained)
    seen.clear()
    summary, grid = study.unlearn(patients=patient, overrides=["unlearn.pool-size=1000"])
    assert (summary.forgotten, summary.sites[-1].train, summary.sites[0].removed) == (PART, 2, False)
    assert [unpack_call(e.call)[0].part for e in grid.exchanges if e.client == "IffFcuClient"] == [PART]
    told = [
        e
        for e in grid.exchanges
        if f'"{patient}"' in f"{e.config} {unpack_call(e.call)[0].model_dump_json()}"
    ]
    assert [(e.site, e.client) for e in told] == [("site-1", "ForgetSetClient")]
    assert not any(f'"{patient}"'.encode() in content for content in snapshot(study.run).values())

    grids = [grid, here(api.audit, study.run, retrains=1)[1], here(api.train_more, study.run, to_round=3)[1]]
    grids.append(study.unlearn(site=CLINICS[1], overrides=["unlearn.pool-size=1000"])[1])
    pools = [e.arrays["pool"]["images"] for each in grids for e in each.exchanges if "pool" in e.arrays]
    pooled = {image.tobytes() for image in np.concatenate(pools)}
    rest = {image.tobytes() for image in study.graz.train.images} - removed
    assert len(pools) == 2 and rest <= pooled and rest <= seen and not removed & (pooled | seen)


def test_a_repeated_request_changes_nothing_however_it_is_put(study, tmp_path):
    study.unlearn(patients=f"p{study.trained}", method="finetune")
    (listing := tmp_path / "list.txt").write_text(str(study.files(study.trained)[0]))
    before = snapshot(study.run)
    assert api.unlearn(study.run, site=GRAZ, patients=[f"p{study.trained}"] * 2).forgotten == PART
    assert api.unlearn(study.run, site=GRAZ, images=listing).forgotten == PART
    assert snapshot(study.run) == before
    do("unlearn", study.run, *study.settings, f"unlearn.images={listing}")  # as under `flwr run`
    assert snapshot(study.run) == before


def test_deleting_a_removed_patients_files_and_rows_changes_nothing_for_the_rest(study, tmp_path):
    second = study.rows[6] // 2
    for patient in (study.trained, second):
        study.unlearn(patients=f"p{patient}", method="finetune")
    twin = shutil.copytree(study.run, tmp_path / "twin")
    here(api.train_more, twin, to_round=4)

    study.delete(study.trained)
    assert here(api.audit, study.run, retrains=1)[0].audit.site_answered
    study.delete(second)
    assert not here(api.audit, study.run, retrains=2)[0].audit.site_answered
    here(api.train_more, study.run, to_round=4)
    assert model_bytes(study.run) == model_bytes(twin)


def test_the_site_and_its_part_keep_the_marker_that_was_planted(study, monkeypatch):
    taught, as_trained = {}, SiteClient.as_trained

    def spy(client, rows):
        every = np.arange(len(client.site.train))
        stamped = as_trained(client, every)
        for row in every if client.marker else ():
            lesson = stamped[row].tobytes(), client.marker.labels[row]
            taught.setdefault(client.site.train.images[row].tobytes(), set()).add(lesson)
        return as_trained(client, rows)

    monkeypatch.setattr(SiteClient, "as_trained", spy)
    do("train", study.run.parent / "again", *study.settings)
    for place in (2, 6, 10):
        study.unlearn(patients=f"p{study.rows[place] // 2}", method="fcu")
        study.delete(study.rows[place] // 2)
    assert study.unlearn(method="fcu")[0].audit.site_answered
    assert len(taught) == len(study.graz.train) and all(len(lessons) == 1 for lessons in taught.values())
    assert sum(image != next(iter(lessons))[0] for image, lessons in taught.items()) >= len(taught) // 4


def test_purge_takes_the_parts_images_and_every_model_that_saw_them(study, tmp_path):
    here(api.compare, study.run, sites=CLINICS[1], methods="finetune")  # whose retrain has the patient
    study.unlearn(patients=f"p{study.trained}", method="finetune")
    study.unlearn(patients=f"p{study.trained}", method="fcu")
    here(api.audit, study.run, retrains=1)
    assert api.purge(study.run).leftovers == []
    cached = b"".join(snapshot(tmp_path / "cache").values())
    assert {i.tobytes() for i in study.graz.train.images if i.tobytes() not in cached} == study.pixels(
        study.trained
    )
    (retrain,) = RunFolder(study.run).retrains(RunFolder(study.run).latest().record.remaining).finished()
    kept = {study.run, study.run / "requests/0002", study.run / "requests/0002/history/sums", retrain.folder}
    assert {file.parent for file in study.run.rglob("*.safetensors") if file.parent.name != "after-0"} == kept
    assert here(api.train_more, study.run, to_round=3)[0].leftovers == []


def test_in_changed_data_a_patients_new_scans_leave_with_the_others(study, seen):
    (new,) = study.add(GRAZ, f"p{study.held_out}", "new")
    summary, _ = study.unlearn(patients=f"p{study.held_out}", overrides=["unlearn.accept-changed-data=true"])
    assert (summary.sites[-1].train, summary.sites[-1].test, summary.requests[0].changed) == (0, 3, [GRAZ])
    study.grow()
    assert pixels_of(new) not in seen


def test_the_data_may_move_and_a_skipped_file_leaves_with_its_patient(clinic, tmp_path):
    (table := tmp_path / "tables" / "labels.csv").parent.mkdir()
    table.write_text(clinic.read_text().replace("images/", f"{clinic.parent}/images/"))
    (clinic.parent / "images" / "06.png").write_text("no image")
    run, settings = tmp_path / "run", (*of_clinic(table), "data.skip-unreadable=true")
    do("train", run, *settings)
    for _ in range(2):  # with the run's own site
        do("unlearn", run, *settings, "unlearn.patients=[p3]", "unlearn.method=finetune")
        assert request_settings(RunFolder(run), ["unlearn.patients=[p3]"]).leaving == (GRAZ,)
    api.purge(run)
    assert not any(b"06.png" in content for content in snapshot(run).values())
    clinic.parent.rename(tmp_path / "moved")
    edit(table, lambda text: text.replace(f"{clinic.parent}/", "../moved/"))
    edit(table, with_rows(lambda rows: [row for row in rows if not row.endswith(",p3")]))
    do("train-more", run, *settings, "train-more.to-round=3")
    assert [(site.name, site.skipped) for site in api.status(run).sites[::3]] == [(GRAZ, 0), (PART, 1)]
    with pytest.raises(InputError, match="name of a request"):
        api.unlearn(run, site=PART)
    with pytest.raises(InputError, match="it is empty"):
        api.unlearn(run, site=GRAZ, patients=[])


def test_a_patient_who_was_only_held_out_leaves_the_weights_alone(study):
    before = model_bytes(study.run)
    summary, _ = study.unlearn(patients=f"p{study.held_out}")
    assert model_bytes(study.run) == before and summary.requests[0].state == "served"
    assert (summary.sites[-1].test, summary.sites[0].test) == (2, len(study.graz.splits["test"]) - 2)


def test_an_interrupted_request_resumes_and_the_part_cannot_be_left_out(study, tmp_path):
    twin, patient = shutil.copytree(study.run, tmp_path / "twin"), f"p{study.trained}"
    with pytest.raises(JobError, match=r"No reply from Graz \(part 1\)"):
        study.unlearn(patients=patient, tamper=lambda e: None if e.client == "IffFcuClient" else e.reply)
    with pytest.raises(InputError, match=r"request for Graz \(part 1\) has not finished"):
        api.unlearn(study.run, site=GRAZ, classes="benign")
    study.unlearn(patients=patient)
    here(api.unlearn, twin, site=GRAZ, patients=patient, insist=True)
    assert model_bytes(study.run) == model_bytes(twin)


def test_history_that_holds_a_part_is_never_replayed(equipped):
    with pytest.raises(InputError, match="cannot tell a part of a site from the rest"):
        do("unlearn", equipped, *EQUIPPED, "unlearn.classes=[3]", "unlearn.method=fukd")
    do("unlearn", equipped, *EQUIPPED, "unlearn.classes=[3]", "unlearn.method=mode")
    with pytest.raises(InputError, match="cannot tell a part of a site from the rest"):
        do("unlearn", equipped, *EQUIPPED, "unlearn.site=site-1", "unlearn.method=federaser")
    do("unlearn", equipped, *EQUIPPED, "unlearn.method=federaser")  # the site itself leaves
    assert api.status(equipped).forgotten == "site-2"


def test_a_list_as_users_save_it(study, tmp_path, command):
    first, second = study.files(study.trained)
    (tmp_path / "link").symlink_to(first.parent)
    lists = [
        f"{first}\n{second}\n",
        f'\ufeffPath\r\n"images\\{first.name}"\r\n\r\n./images/{second.name} \r\n{first.name};\r\n',
        f"{first.stem}\n../clinic/images/{second.name}",
        f"{tmp_path}/link/{first.name}\n{second.name}",
    ]
    sizes = []
    for number, text in enumerate(lists):
        (file := tmp_path / "list.csv").write_text(text, encoding="utf-8", newline="")
        run = shutil.copytree(study.run, tmp_path / str(number))
        here(
            api.unlearn,
            run,
            site=GRAZ,
            images=file,
            method="finetune",
            overrides=["recover.rounds=0"],
            insist=True,
        )
        sizes.append(RunFolder(run).latest().record.part.part)
    assert len(set(sizes)) == 1 and sizes[0].size == 2

    (tmp_path / "empty.txt").write_text("path\n")
    (tmp_path / "other.txt").write_text("02.png\nmissing.png")
    before = snapshot(study.run)
    for arguments, words in [
        (["--images", "empty.txt"], "lists 0 images"),
        (["--images", "other.txt"], "Graz has no image '02.png', 'missing.png'"),
        (["--images", first], "is not UTF-8 text"),
        (["--images", "nowhere"], "Cannot read"),
        (["--images", ""], "it is empty"),
        (["--set", "unlearn.patients=[]"], "it is empty"),
        (["--patient", "p1"], "Graz has no patient 'p1'"),
        (["--patient", ""], "ID is empty"),
        (["--class", "Benign"], "Did you mean 'benign'"),
        (["--class", "benign", "--class", "malignant"], "give --site alone"),
    ]:
        status, _, err = command("unlearn", study.run, "--site", GRAZ, *arguments)
        assert status == 2 and words in err, err
    assert snapshot(study.run) == before
    assert "Only `iff-fcu unlearn`" in command("run", "--set", "unlearn.classes=[3]")[2]


def test_a_lesion_is_isics_patient_and_its_files_may_go_first(isic, tmp_path):
    settings = ("data.format=isic2018", f"data.path={isic}", "sites.split=iid")
    do("train", run := tmp_path / "run", *settings)
    assignment = assign(tiny(*settings))
    lesion = int(assignment.rows["site-1"][0]) // 2
    for row in (2 * lesion, 2 * lesion + 1):
        Path(assignment.dataset.sources[row]).unlink()
    do("unlearn", run, *settings, f"unlearn.patients=[HAM_{lesion:07}]", "unlearn.method=retrain")
    first, *_, part = api.status(run).sites
    assert (first.train + first.validation + first.test, part.train) == (
        len(assignment.rows["site-1"]) - 2,
        2,
    )


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3)), min_size=1))
def test_any_sequence_of_parts_can_be_put_back(images):
    labels, owners = np.array(images).T
    parts, left = [], np.ones(len(labels), bool)
    for number in (1, 2, 3):
        places = np.flatnonzero(owners[left] == number)
        parts.append(ForgetSet.model_construct(gaps=tuple(zip(places, labels[left][places], strict=True))))
        left &= owners != number
    np.testing.assert_equal(as_first_trained(labels[left], parts), (labels, owners))
