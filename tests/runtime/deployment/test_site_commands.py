"""What a real site does and keeps on its own machine. The sites run in this process."""

import json
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest

from iff_fcu_app import api
from iff_fcu_app.client_app import app
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.messages import header_of
from iff_fcu_app.runtime.approval import check_approved
from iff_fcu_app.runtime.deployment.folders import read_site
from iff_fcu_app.runtime.environment import with_variables
from tests.support.consortium import SITES, STUDY, configure, write_site
from tests.support.grid import WatchedGrid
from tests.support.helpers import connected_to, edit, snapshot
from tests.support.study import pixels_of

pytestmark = pytest.mark.usefixtures("brief_audit")
GRAZ, MARY, ZURICH = SITES
SETTINGS = [
    f"{section}.{key}={value}".replace("'", "")
    for section, table in STUDY.items()
    for key, value in table.items()
]


class Sites:
    def __init__(self, root):
        self.root, self.run, self.offline = root, root / "run", set()
        self.folders = api.kit(root / "kit", host="127.0.0.1", sites=SITES)
        for number, site in enumerate(SITES):
            self.fill(site, number)
        with self.online():
            api.train(
                out=self.run, connection="ours", overrides=[*SETTINGS, "data.image-size=16"], progress=False
            )

    def fill(self, site, number):
        write_site(self.folders[site] / "data", number)
        configure(self.folders[site], data_path="data/labels.csv")

    @contextmanager
    def online(self):
        configs = {site: read_site(folder) for site, folder in self.folders.items()}

        def answer(call, context):
            with with_variables({"IFF_FCU_CACHE": str(configs[context.node_config["site"]].state / "cache")}):
                return app(call, context)

        tables = {
            site: each.model_dump(by_alias=True, exclude={"server"}, exclude_none=True)
            for site, each in configs.items()
        }
        grid = WatchedGrid(tables, answer=answer)
        grid.offline = self.offline
        with connected_to(grid):
            yield grid

    def do(self, job, **keywords):
        with self.online() as grid:
            return job(self.run, progress=False, **keywords), grid

    def stored(self, site):
        return b"".join(snapshot(self.folders[site] / "state").values())

    def pixels(self, site, patient):
        return [pixels_of(self.folders[site] / "data" / f"scan_{2 * patient + n:02}.png") for n in (0, 1)]

    def log(self, site):
        return [
            json.loads(line) for line in (self.folders[site] / "state/activity.log").read_text().splitlines()
        ]


@pytest.fixture
def sites(tmp_path, monkeypatch):
    monkeypatch.delenv("IFF_FCU_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("iff_fcu_app.jobs.dispatch.refresh_report", lambda *_: None)
    return Sites(tmp_path)


def test_a_site_files_a_request_and_the_server_never_sees_the_id(sites, command):
    for folder, patient, words in (
        (GRAZ, "patient-1-4", "No run has had the patient"),
        (GRAZ, " ", "ID is empty"),
    ):
        status, _, err = command("request", sites.folders[folder], "--patient", patient)
        assert status == 2 and words in err
    with pytest.raises(InputError, match="No site that is online has filed"):
        sites.do(api.unlearn, filed=True)
    api.request(
        sites.folders[GRAZ], patients="PATIENT-0-4", reference="DPO-1 (patient-0-4)", received="2026-02-03"
    )
    api.request(sites.folders[MARY], patients=["patient-1-4", "patient-1-5"])
    assert len(sites.do(api.train_more, to_round=3, insist=True)[0].filed) == 2

    summary, grid = sites.do(api.unlearn, filed=True, method="retrain", insist=True)
    (request,) = summary.requests
    assert [(each.sites, each.images) for each in request.filings] == [((GRAZ,), 2), ((MARY,), 4)]
    assert (
        request.filings[0].reference == "DPO-1 ([patient])" and str(request.received.date()) == "2026-02-03"
    )
    messages = [
        str(message.content.config_records) for each in grid.exchanges for message in (each.call, each.reply)
    ]
    everything = "".join(messages).encode() + b"".join(snapshot(sites.run).values()) + sites.stored(GRAZ)
    assert b"patient-0-4" not in everything.lower() and summary.filed == []
    assert len(sites.do(api.unlearn, filed=True, method="retrain")[0].requests) == 1


def test_purge_gets_receipts_names_who_was_not_reached_and_can_be_repeated(sites, command):
    sites.offline.add(ZURICH)
    sites.do(api.unlearn, site=ZURICH, method="retrain", insist=True)
    sites.do(api.unlearn, site=GRAZ, patients="patient-0-4", method="retrain", insist=True)
    erased, other = sites.pixels(GRAZ, 4), sites.pixels(GRAZ, 5)
    assert all(pixels in sites.stored(GRAZ) for pixels in erased)
    with sites.online():
        status, out, _ = command("purge", sites.run, "--yes")
    assert status == 0 and "Receipt from Graz" in out and "deleted 2 cached images" in out
    assert "Not reached: Zürich" in out and "may still lie at Zürich" in out
    assert [pixels in sites.stored(GRAZ) for pixels in (*erased, *other)] == [False, False, True, True]
    pages = [api.certificate(sites.run, request=n, out=sites.root / f"{n}.html").read_text() for n in (1, 2)]
    assert (
        "Partly." in pages[0]
        and "No deletion has been confirmed by Zürich" in pages[0]
        and "Yes." in pages[1]
    )

    sites.offline.clear()
    assert [request.unconfirmed for request in sites.do(api.purge)[0].requests] == [[], []]
    assert not list(sites.folders[ZURICH].glob("state/runs/*")) and sites.pixels(ZURICH, 0)[
        0
    ] not in sites.stored(ZURICH)


def test_purge_does_its_own_part_if_the_server_is_down(sites):
    sites.do(api.unlearn, site=ZURICH, method="auto", insist=True)
    with mock.patch(
        "iff_fcu_app.runtime.deployment.connection.Connection", side_effect=InputError("Cannot reach it.")
    ):
        summary = api.purge(sites.run)
    assert summary.leftovers == [] and summary.requests[0].unconfirmed == [ZURICH]
    assert summary.purge.unreached[ZURICH] == "Cannot reach it."


def test_pictures_of_a_site_that_left_offline_train_at_no_other_site(sites, seen):
    sites.offline.add(ZURICH)
    sites.do(api.unlearn, site=ZURICH, method="retrain", insist=True)
    sites.folders |= api.kit(sites.root / "kit", add="Linz")
    sites.fill("Linz", 3)
    for site in (GRAZ, "Linz"):
        data = sites.folders[site] / "data"
        for number in range(6):
            shutil.copy(sites.folders[ZURICH] / "data" / f"scan_{number:02}.png", data / f"copy_{number}.png")
            edit(data / "labels.csv", lambda text, n=number: f"{text}copy_{n}.png,naevus,other-{n}\n")
    seen.clear()
    summary, _ = sites.do(api.train_more, to_round=3, accept_new_data=True, insist=True)
    banned = [pixels for patient in range(3) for pixels in sites.pixels(ZURICH, patient)]
    assert summary.further[0].joined == ["Linz"] and summary.requests[0].basis == "exact"
    assert not any(pixels in seen or pixels in sites.stored(GRAZ) + sites.stored("Linz") for pixels in banned)
    assert [site.train + site.validation + site.test for site in summary.sites[:2]] == [60, 96]


def test_a_registered_site_that_the_run_lacks_is_named(sites, command):
    sites.folders |= api.kit(sites.root / "kit", add="Linz")
    sites.fill("Linz", 3)
    with sites.online():
        assert (
            "Registered, but not in this run: Linz"
            in command("train-more", sites.run, "--to-round=3", "--insist")[2]
        )


def test_a_site_inspects_and_purges_its_own_machine(sites, command):
    graz = sites.folders[GRAZ]
    assert "Graz has deleted 60 cached images" in command("purge", graz)[1]
    status, out, _ = command("inspect", graz, "--json")
    assert status == 0 and [(site["name"], site["groups"]) for site in json.loads(out)["sites"]] == [
        (GRAZ, 30)
    ]
    assert sites.pixels(GRAZ, 0)[0] not in sites.stored(GRAZ)
    assert sites.do(api.train_more, to_round=3, insist=True)[0].further[0].finished
    assert command("purge", graz, "--leave", "--yes")[0] == 0 and not (graz / "state" / "runs").exists()
    assert "--set data.format=table" in command("inspect", graz)[2]
    assert command("inspect", graz, "--set", "data.format=table")[0] == 0


def test_a_site_logs_every_call_and_reply_but_no_id(sites):
    for folder in sites.folders.values():
        configure(folder, share_images=30)
    before = len(sites.log(GRAZ))
    _, grid = sites.do(api.unlearn, site=MARY, patients=[f"patient-1-{n}" for n in range(4, 8)], insist=True)
    lines = sites.log(GRAZ)[before:]
    asked = [line["client"].partition(":")[2] for line in lines if line["event"] == "asked"]
    assert asked == [each.client for each in grid.exchanges if each.site == GRAZ] and len(lines) == 2 * len(
        asked
    )
    shared = sum(
        each.config["count"]
        for each in grid.exchanges
        if (each.site, each.client) == (GRAZ, "ShareImagesClient")
    )
    assert sum(line.get("images", 0) for line in lines) == shared > 0 and all(line["time"] for line in lines)
    assert "patient-1-4" not in str(sites.log(MARY))


@pytest.mark.parametrize("setting", ["train.mods=[json:loads]", "model.name=collections:OrderedDict"])
def test_a_site_imports_no_module_that_it_has_not_approved(sites, setting):
    header = header_of(sites.do(api.train_more, to_round=3, insist=True)[1].exchanges[-1].call)
    key, _, name = setting.partition("=")
    name = name.strip("[]")
    if key == "model.name":
        header = header.model_copy(update={"spec": header.spec.model_copy(update={"architecture": name})})
    settings = header.settings.changed("train", mods=(name,) * (key == "train.mods"))
    with pytest.raises(InputError, match="has not approved it"):
        check_approved(read_site(sites.folders[GRAZ]), settings, header)
    configure(sites.folders[GRAZ], approved_code=["json", "collections"])
    check_approved(read_site(sites.folders[GRAZ]), settings, header)
