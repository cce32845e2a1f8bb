"""Runs the manual's `iff-fcu` commands as written, on tiny data and on the local backend."""

import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from iff_fcu_app import api
from iff_fcu_app.core import registry
from iff_fcu_app.core.config import SELECTORS, Settings
from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.core.registry import METHODS
from iff_fcu_app.ml.models import describe_model, initial_weights
from tests.support.grid import WatchedGrid
from tests.support.helpers import EQUIPPED, ROOT, TINY, commands_in, connected_to, noise, write_isic

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SITES, CLASSES = ("Graz", "Leeds", "Linz", "Wien"), ("melanoma", "naevus")
OWN = ("sites.count", "unlearn.site", "sites.public-share")
SMALL = [each for each in (*TINY, *EQUIPPED) if not each.startswith(OWN)]
SMALL += ["train.rounds=1", "train.local-steps=1", "sites.min-size=2", "model.name=small-resnet"]
SMALL += ["model.pretrained=false", "sites.count=4", "data.image-size=8"]


def text_of(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def section(name, heading):
    """The text under a second-level heading, with its subsections."""
    return text_of(name).split(f"\n## {heading}\n")[1].partition("\n## ")[0]


@pytest.fixture
def desk(command, monkeypatch, tmp_path):
    """The files that the manual speaks of."""
    rows = {site: ["path,label,site,group,sex,age"] for site in SITES}
    for number in range(160):
        site, file = SITES[number % 4], noise(Path(f"my-images/{number}.png"), number)
        patient = "P17" if number == 17 else f"P{number + 1}"  # who is at two sites
        rows[site].append(
            f"{file},{CLASSES[number // 4 % 2]},{site},{patient},{'fm'[number % 3 % 2]},{number // 2}"
        )
    for site, own in rows.items():
        Path(f"{site}.csv").write_text("\n".join(own))
    Path("labels.csv").write_text(
        "\n".join([rows["Graz"][0], *(r for own in rows.values() for r in own[1:])])
    )
    Path("study.toml").write_text(re.search(r"```toml\n(.*?)```", text_of("tutorial"), re.DOTALL)[1])
    Path("withdrawn.txt").write_text("my-images/0.png\nmy-images/4.png\n")
    Path("requests.csv").write_text(re.search(r"```csv\n(.*?)```", text_of("erasure"), re.DOTALL)[1])
    Path("outlines.toml").write_text(re.search(r"```toml\n(.*?)```", text_of("tasks"), re.DOTALL)[1])
    Image.fromarray(np.tri(12, 16, dtype=np.uint8)).save("mask.png")
    outlines = Path("labels.csv").read_text().replace("label", "mask")
    Path("outlines.csv").write_text(re.sub("|".join(CLASSES), "mask.png", outlines))
    shutil.copy("Linz.csv", "other-hospital.csv")
    Path("examples").symlink_to(ROOT / "examples")
    write_isic(Path("FOLDER"))
    trained = initial_weights(
        describe_model(load_settings("digits", SMALL), CLASSES), pretrained=False, seed=9
    )
    torch.save({name: torch.from_numpy(array) for name, array in trained.items()}, "best.pt")

    def small(conf, own):
        settings = load_settings(conf, [*SMALL, *["model.name=unet"] * (conf == "outlines.toml"), *own])
        return settings if settings.deployed else settings.changed("compute", backend="local", ray_address="")

    nodes = {site: {"site": site, "data-path": str(tmp_path / f"{site}.csv")} for site in SITES}
    monkeypatch.setattr(api, "load_settings", small)
    monkeypatch.setattr("sys.stdin", mock.Mock(readline=lambda: "y"))
    with (
        connected_to(WatchedGrid(nodes)),
        mock.patch("iff_fcu_app.jobs.dispatch.refresh_report"),  # which takes a second each time
        mock.patch("iff_fcu_app.jobs.comparison_files.write_report"),
    ):
        yield


# The measurements' commands take hours, on real data. test_simulation.py runs the experiments from a wheel.
MANUAL = [page for page in PAGES if commands_in(page) and page.stem not in ("benchmarks", "experiments")]


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_the_commands_work(page, command, desk):
    for words in commands_in(page):
        words = [word.replace("=/shared/isic2018", "=FOLDER") for word in words]
        if "SITE" in words or "--filed" in words:  # test_site_commands.py has real sites' folders for these
            words.append("--help")
        elif words[0] == "train":  # a page may use one name for two examples
            shutil.rmtree(words[words.index("--out") + 1], ignore_errors=True)
        elif words[1] == "RUN" or (words[1].startswith("runs/") and not Path(words[1]).exists()):
            conf = "study.toml" if re.search("Graz|--requests|runs/study", " ".join(words)) else "digits"
            assert command("train", conf, "--out", f"trained/{conf}")[0] == 0
            shutil.rmtree(words[1], ignore_errors=True)
            shutil.copytree(f"trained/{conf}", words[1])
        if words[0] == "recall":
            Path("model.onnx").unlink()  # as the line before it does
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_source_file_and_folder_that_is_named_exists(page):
    top = "iff_fcu_app|strategies|clients|tests|benchmarks|examples|conf|deploy"
    named = re.findall(rf"(?<![\w/])(?:{top})/[\w/]*(?:\.py|\.toml)?", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_diagram_names_modules_that_exist():
    modules = re.findall(r"[\w/]+\.py", section("development", "The path of a request"))
    assert modules
    for module in modules:
        assert (ROOT / module).is_file() or (ROOT / "iff_fcu_app" / module).is_file(), module


def test_the_readme_lists_every_page():
    contents = PAGES[0].read_text().partition("## Documentation")[2]
    listed = re.findall(r"^\| \[[^]]+\]\((docs/\w+\.md)\)", contents, re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


def test_the_manual_lists_every_setting_and_no_other():
    documented = re.findall(
        r"^\| `(seed|[a-z-]+\.[a-z-]+)` \|", section("reference", "Settings"), re.MULTILINE
    )
    unset = [
        "recover.learning-rate",
        "model.mean",
        "model.std",
        "marker.sites",
        "data.volume-size",
        "data.spacing",
    ]
    assert sorted(documented) == sorted(
        [*Settings().flat(), *unset, *(f"unlearn.{key}" for key in SELECTORS)]
    )


def test_the_manual_gives_every_methods_needs_and_options():
    table, needs, options = section("methods", "What each method needs"), {}, []
    for names, listed in re.findall(r"^\| (`[a-z`, -]+`) \| [^|\n]+ \|([a-z`, -]+)\|$", table, re.MULTILINE):
        needs |= dict.fromkeys(re.findall("`(.+?)`", names), tuple(re.findall("`(.+?)`", listed)))
    classes = {name: registry.find("method", name) for name in METHODS}
    assert needs == {name: kind.needs for name, kind in classes.items()}
    for name, kind in classes.items():
        options += [f"{name}.{field.alias}" for field in kind.Options.model_fields.values()]
    assert re.findall(r"^\| `([a-z]+\.[a-z-]+)` \|", section("methods", "Options"), re.MULTILINE) == options
