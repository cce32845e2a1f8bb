"""Sites with their own node configs, in this process. deployment/ has them on real hosts."""

import shutil
from unittest import mock

import pytest

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError, JobError
from tests.support.grid import WatchedGrid
from tests.support.helpers import (
    CLINICS,
    TINY,
    connected_to,
    edit,
    here,
    model_bytes,
    of_clinic,
    snapshot,
    with_rows,
)

GRAZ, MARY, ZURICH = CLINICS
STUDY = (*TINY, "data.format=table", "data.path=/nowhere/labels.csv", "unlearn.insist=true")


@pytest.fixture(autouse=True)
def no_report():
    with mock.patch("iff_fcu_app.jobs.dispatch.refresh_report"):
        yield


@pytest.fixture
def nodes(clinic):
    configs = {}
    for number, site in enumerate(CLINICS):
        edit(table := shutil.copy(clinic, clinic.with_name(f"{number}.csv")), only(site))
        configs[site] = {"site": site, "data-path": str(table), "share-images": 12}
    return configs


def only(word):
    return with_rows(lambda rows: [row for row in rows if word in row])


def train(nodes, run, *overrides, grid=None):
    with connected_to(grid or WatchedGrid(nodes)):
        api.train(out=run, connection="ours", overrides=[*STUDY, *overrides], progress=False)


def unlearn(nodes, run, *overrides, site=GRAZ, **more):
    with connected_to(WatchedGrid(nodes)) as grid:
        return api.unlearn(run, site=site, insist=True, overrides=overrides, progress=False, **more), grid


@pytest.mark.parametrize("part", [{}, {"patients": ["p0", "p3", "p6"]}])
def test_sites_read_their_own_paths_alone_and_the_model_is_the_simulations(nodes, clinic, tmp_path, part):
    train(nodes, run := tmp_path / "run")
    grid = unlearn(nodes, run, **part)[1]
    here(api.train, out=(twin := tmp_path / "twin"), overrides=[*TINY, *of_clinic(clinic)])
    here(api.unlearn, twin, site=GRAZ, insist=True, **part)
    assert model_bytes(run) == model_bytes(twin) != model_bytes(twin / "origin")
    others = [str(e.call.content.config_records) for e in grid.exchanges if e.site != GRAZ]
    assert others and not any('"p3"' in text or '"gaps"' in text for text in others)


def test_images_are_brokered_only_with_consent_and_up_to_its_limit(nodes, tmp_path):
    train(nodes, run := tmp_path / "run")
    del nodes[MARY]["share-images"]
    with pytest.raises(InputError, match=r"ward 2> allows 0 of the 10 .* --method auto.*retain-source=local"):
        unlearn(nodes, run)
    nodes[MARY]["share-images"] = 4
    with pytest.raises(InputError, match=r"allows 4 of the 10 .* set unlearn.pool-size=8"):
        unlearn(nodes, run)
    assert not api.status(run).requests

    donors = [
        e.config["count"] for e in unlearn(nodes, run, "unlearn.pool-size=8")[1].exchanges if shares_images(e)
    ]
    assert donors == [4, 4]
    nodes[MARY]["share-images"] = nodes[ZURICH]["share-images"] = 0
    assert not any(map(shares_images, unlearn(nodes, run, method="auto")[1].exchanges))


def shares_images(exchange):
    return exchange.client == "ShareImagesClient"


def test_a_site_holds_to_its_limit_whatever_the_server_asks(nodes, tmp_path):
    train(nodes, run := tmp_path / "run")
    with (
        mock.patch("strategies.transport.consent.pool_counts", return_value={MARY: 13}),
        pytest.raises(InputError, match="asked for 13 images, and its share-images is 12"),
    ):
        unlearn(nodes, run)


def test_no_image_is_brokered_through_a_superlink_with_a_database(nodes, tmp_path):
    train(nodes, run := tmp_path / "run")
    parent = mock.Mock(as_dict=lambda *_, **__: {"cmdline": ["bin/flower-superlink", "--database=state.db"]})
    with mock.patch("psutil.Process.parents", return_value=[parent]):
        with pytest.raises(InputError, match="--database, where brokered images would reach the disk"):
            unlearn(nodes, run)
        assert unlearn(nodes, run, "unlearn.retain-source=local")[0].requests[0].finished


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image-size": 64}, r"Zürich: .* other preprocessing: image-size = 64 \(the run has 16\)"),
        ({"site": GRAZ}, "Zürich calls itself 'Graz'"),
        ({"share-imags": 1}, "Zürich: Its node config: Unknown setting 'share-imags'. Did you mean"),
        ({"data-path": "/no/such.csv"}, "Zürich: Its data cannot be read .* own log says why"),
    ],
)
def test_a_wrong_node_config_is_reported_by_site_before_training(nodes, tmp_path, change, message):
    nodes[ZURICH] |= change
    with pytest.raises(InputError, match=message):
        train(nodes, tmp_path / "run")
    assert not (tmp_path / "run" / "manifest.json").exists()


def test_other_classes_are_reported_by_site_and_a_list_lets_a_site_lack_one(nodes, clinic, tmp_path):
    edit(table := clinic.with_name("2.csv"), lambda text: text.replace("malignant", "melanoma"))
    with pytest.raises(InputError, match="Zürich lacks malignant and also has melanoma"):
        train(nodes, tmp_path / "run")
    edit(table, only("benign"))
    train(nodes, tmp_path / "run", "data.classes=[benign,malignant]")
    assert api.status(tmp_path / "run").training.finished


def test_a_repeated_name_and_repeated_data_are_refused(nodes, tmp_path):
    with pytest.raises(InputError, match="More than one node is registered as Graz"):
        train([*nodes.items(), (GRAZ, nodes[ZURICH])], tmp_path / "run")
    nodes[ZURICH]["data-path"] = nodes[GRAZ]["data-path"]
    with pytest.raises(InputError, match="Graz and Zürich have the same images"):
        train(nodes, tmp_path / "run")


def test_the_names_of_a_sites_files_stay_there(nodes, clinic, tmp_path):
    (clinic.parent / "images" / "00.png").write_text("no image")
    with pytest.raises(InputError, match=r"Graz: Cannot read 1 of the images.*own log lists them") as caught:
        train(nodes, tmp_path / "run")
    train(nodes, tmp_path / "run", "data.skip-unreadable=true")
    assert b"00.png" not in b"".join([str(caught.value).encode(), *snapshot(tmp_path / "run").values()])


@pytest.mark.parametrize(
    "fault", [lambda text: text.replace("00.png,benign", "00.png,"), lambda text: text[22:]]
)
def test_so_do_those_in_a_faulty_table(nodes, clinic, tmp_path, caplog, fault):
    edit(clinic.with_name("0.csv"), fault)
    with pytest.raises(InputError, match="Graz: Its data cannot be read in the format 'table'") as caught:
        train(nodes, tmp_path / "run")
    assert ".png" not in str(caught.value) and "0.csv" in caplog.text


def test_a_missing_site_is_waited_for_and_named_but_a_removed_one_is_not_needed(nodes, tmp_path):
    (grid := WatchedGrid(nodes)).offline.add(ZURICH)
    with pytest.raises(JobError, match=r"No node of Zürich came online within compute.reconnect = 0"):
        train(nodes, run := tmp_path / "run", "compute.reconnect=0", grid=grid)
    train(nodes, run)
    del nodes[GRAZ]
    with pytest.raises(InputError, match=r"No node of that name is registered. Unknown site 'Graz'"):
        unlearn(nodes, run, method="fcu")
    assert unlearn(nodes, run, method="auto")[0].requests[0].method == "ledger"
    with connected_to(WatchedGrid(nodes)):
        assert api.train_more(run, to_round=3).further
