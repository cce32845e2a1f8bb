"""Runs the manual's `iff-fcu` commands as written, on tiny data and with the sites in this process."""

import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from iff_fcu_app import api
from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.jobs.dispatch import run_job
from iff_fcu_app.ml.models import describe_model, initial_weights
from iff_fcu_app.runtime import launcher
from tests.support.grid import LocalGrid
from tests.support.helpers import EQUIPPED, ROOT, TINY, noise, write_isic

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SITES, CLASSES = ("Graz", "Leeds", "Linz", "Wien"), ("melanoma", "naevus")
OWN = ("sites.count", "unlearn.site", "sites.public-share", "unlearn.learning-rate")
SMALL = [each for each in (*TINY, *EQUIPPED) if not each.startswith(OWN)]
SMALL += ["train.rounds=1", "train.local-steps=1", "sites.min-size=2", "model.name=small-resnet"]
SMALL += ["model.pretrained=false", "sites.count=4", "data.image-size=8"]


def commands_in(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text().replace("\\\n", ""), re.DOTALL)
    lines = [line for block in blocks for line in block.splitlines() if line.startswith("iff-fcu ")]
    return [shlex.split(line.partition(" > ")[0], comments=True)[1:] for line in lines]


@pytest.fixture
def desk(command, monkeypatch, tmp_path):
    """The files that the manual speaks of."""
    rows = {site: ["path,label,site,group"] for site in SITES}
    for number in range(160):
        site, file = SITES[number % 4], noise(Path(f"my-images/{number}.png"), number)
        rows[site].append(f"{file},{CLASSES[number // 4 % 2]},{site},P{number + 1}")
    for site, own in rows.items():
        Path(f"{site}.csv").write_text("\n".join(own))
    Path("labels.csv").write_text(
        "\n".join([rows["Graz"][0], *(r for own in rows.values() for r in own[1:])])
    )
    Path("study.toml").write_text(re.search(r"```toml\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1])
    Path("withdrawn.txt").write_text("my-images/0.png\nmy-images/4.png\n")
    Path("examples").symlink_to(ROOT / "examples")
    write_isic(Path("FOLDER"))
    trained = initial_weights(
        describe_model(load_settings("digits", SMALL), CLASSES), pretrained=False, seed=9
    )
    torch.save({name: torch.from_numpy(array) for name, array in trained.items()}, "best.pt")

    def in_this_process(job, settings, start, run, show):
        nodes = len(SITES) if settings.sites.split == "column" else settings.sites.count
        if settings.deployed:
            nodes = {site: {"site": site, "data-path": str(tmp_path / f"{site}.csv")} for site in SITES}
        run_job(job, settings, run, LocalGrid(nodes, record=False))

    monkeypatch.setattr(api, "load_settings", lambda conf, own: load_settings(conf, [*SMALL, *own]))
    monkeypatch.setattr(launcher, "_run_on_flower", in_this_process)
    monkeypatch.setattr("sys.stdin", mock.Mock(readline=lambda: "y"))
    with (
        mock.patch("iff_fcu_app.runtime.deployment.connection.Connection") as connection,
        mock.patch("iff_fcu_app.jobs.dispatch.write_report"),  # which takes a second each time
        mock.patch("iff_fcu_app.jobs.comparison_files.write_report"),
    ):
        connection().sites.return_value = list(SITES)
        yield


# The measurements' commands take hours, on real data.
MANUAL = [page for page in PAGES if commands_in(page) and page.stem != "results"]


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_the_commands_work(page, command, desk):
    for words in commands_in(page):
        words = [word.replace("=/shared/isic2018", "=FOLDER") for word in words]
        if words[0] == "train":  # a page may use one name for two examples
            shutil.rmtree(words[words.index("--out") + 1], ignore_errors=True)
        elif words[1] == "RUN" or (words[1].startswith("runs/") and not Path(words[1]).exists()):
            conf = "study.toml" if "Graz" in words else "digits"
            assert command("train", conf, "--out", f"trained/{conf}")[0] == 0
            shutil.rmtree(words[1], ignore_errors=True)
            shutil.copytree(f"trained/{conf}", words[1])
        status, _, errors = command(*words)
        if "compute.device=cuda" in words and not torch.cuda.is_available():
            assert status == 2 and "finds no GPU" in errors
        else:
            assert status == 0, (words, errors)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.is_file(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                file
            )
