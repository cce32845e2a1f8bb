import io
import shutil
import tomllib
import zipfile

from flwr.cli.build import build_fab_from_disk
from flwr.common.config import flatten_dict

from iff_fcu_app import __version__
from iff_fcu_app.core.config import Settings
from iff_fcu_app.runtime.workspace import FLOWER_APP
from tests.support.helpers import ROOT

PACKAGES = ("iff_fcu_app", "strategies", "clients", "conf")


def test_the_launchers_app_is_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    app = project["tool"]["flwr"]["app"]
    settings = {key: app["config"].pop(key) for key in app["config"].keys() - FLOWER_APP["config"].keys()}
    assert app == FLOWER_APP
    keys = flatten_dict(settings)
    assert "train.rounds" in keys and keys.keys() <= Settings().flat().keys() and set(keys.values()) == {""}
    assert project["project"]["version"] == __version__


def test_the_bundle_holds_code_and_presets_only(tmp_path, origin):
    for name in PACKAGES:
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shutil.copytree(origin, tmp_path / "my-run")
    for stray in ("data/patients.json", "data/conf/site.toml", "conf/patients.json", "notes.md", "mine.py"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("{}")
    bundled = set(zipfile.ZipFile(io.BytesIO(build_fab_from_disk(tmp_path))).namelist())
    ours = {file for name in PACKAGES for file in (ROOT / name).rglob("*") if file.suffix in (".py", ".toml")}
    assert bundled == {str(file.relative_to(ROOT)) for file in ours} | {"pyproject.toml", ".info/CONTENT"}
