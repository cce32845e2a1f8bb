"""Three hospitals with generated images, as a kit's folders and as one table for a simulation."""

import csv
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from iff_fcu_app import api
from iff_fcu_app.core.config_io import read_toml
from iff_fcu_app.runtime.deployment import keys
from tests.support.helpers import noise
from tests.support.hosts import Host, Network, Program

SITES = ("Graz", "St. Mary's <ward 2>", "Zürich")
CLASSES = ("carcinoma", "melanoma", "naevus")
STUDY = {
    "data": {"format": "table", "image-size": 32},
    "train": {"rounds": 2, "local-steps": 2, "batch-size": 16, "augment": ["flip"]},
    "unlearn": {"steps": 3, "fgmp-every": 2, "pool-size": 40},
    "compute": {"device": "cpu", "precision": "fp32"},
}


@dataclass
class Consortium:
    study: Path  # the same data, for a simulation
    server: Host
    service: Program
    sites: dict[str, Host]
    nodes: dict[str, Program]
    network: Network


@contextmanager
def running(root):
    study = write_sites(root / "data")
    with Network(root) as network:
        server, sites = (
            network.add("server"),
            {site: network.add(f"site-{n}") for n, site in enumerate(SITES)},
        )
        private, public = keys.site_keys()
        (root / "own.pub").write_text(f"{public} admin@graz\n")
        folders = api.kit(root / "kit", host=server.address, sites=SITES, keys={"Graz": root / "own.pub"})
        (folders["Graz"] / "site.key").write_bytes(private)
        shutil.move(root / "kit" / "server", server.home / "kit")
        (server.home / "study.toml").write_text(tomli_w.dumps(STUDY))
        server.hide(root / "data")
        server.env["OMP_NUM_THREADS"] = "1"  # as in the simulation, since the server inverts matrices
        service, nodes = server.start("kit/start.sh"), {}
        for number, (site, host) in enumerate(sites.items()):
            shutil.move(folders[site], host.home / "kit")
            shutil.copytree(root / "data" / str(number), host.home / "kit" / "data")
            configure(
                host.home / "kit", data_path="data/labels.csv", share_images=25, threads=1, code_path="."
            )
            host.hide(root / "data")
            server.hide(host.home)
            nodes[site] = host.start("kit/start.sh")
        service.wait_for("The server is up")
        yield Consortium(study, server, service, sites, nodes, network)


def write_sites(root):
    """A folder with a table for each site. Returns the study's settings file, which simulates them."""
    everyone = []
    for number, site in enumerate(SITES):
        rows = write_site(root / str(number), number)
        everyone += [[f"{number}/{name}", *rest, site] for name, *rest in rows]
    _write(root / "labels.csv", [["path", "label", "group", "site"], *everyone])
    study = STUDY | {"data": STUDY["data"] | {"path": str(root / "labels.csv")}, "sites": {"split": "column"}}
    (root / "study.toml").write_text(tomli_w.dumps(study))
    return root / "study.toml"


def write_site(folder, number):
    """One site's images and its table, whose rows are returned."""
    rows = []
    for image in range(60 + 12 * number):
        file, patient = noise(folder / f"scan_{image:02}.png", 1000 * number + image), image // 2
        rows.append([file.name, CLASSES[patient % 3], f"patient-{number}-{patient}"])
    _write(folder / "labels.csv", [["path", "label", "group"], *rows])
    return rows


def _write(file, rows):
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows(rows)


def configure(site_folder, **keys):
    file = site_folder / "node.toml"
    changes = {key.replace("_", "-"): value for key, value in keys.items()}
    file.write_text(tomli_w.dumps(read_toml(file) | changes), encoding="utf-8")
