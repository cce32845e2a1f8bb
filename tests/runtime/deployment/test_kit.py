import stat
import tomllib

import pytest
import yaml
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store
from flwr.cli.build import build_fab_from_disk

from iff_fcu_app import api
from iff_fcu_app.runtime.deployment import keys
from iff_fcu_app.runtime.deployment.code_digest import bundle_digest
from iff_fcu_app.runtime.deployment.folders import read_server, read_site
from iff_fcu_app.runtime.workspace import Workspace, installed_digest
from tests.support.helpers import ROOT, edit, snapshot, tiny

TWO = ("--site", "Graz", "--site", "Linz")


def test_a_kit_has_a_folder_for_each_site_with_its_own_secret_alone(tmp_path):
    names = ["Graz", '../$(rm) "x" @port', "7"]
    (tmp_path / "own.pub").write_text(f"\ufeff{(own := keys.site_keys()[1])} me@graz\r\n")
    folders = api.kit(
        kit := tmp_path / "kit", host="FL.example.org", sites=names, keys={"Graz": tmp_path / "own.pub"}
    )
    assert [folder.relative_to(kit).as_posix() for folder in folders.values()] == [
        "sites/graz",
        "sites/rm-x-port",
        "sites/7",
    ]
    server = read_server(kit / "server")
    assert list(server.sites) == names and server.sites["Graz"] == own
    secrets = {name for name, content in snapshot(kit).items() if b"PRIVATE KEY" in content}
    assert secrets == {"server/server.key", "sites/rm-x-port/site.key", "sites/7/site.key"}
    assert {stat.S_IMODE((kit / name).stat().st_mode) for name in secrets} == {0o600}
    for name, folder in folders.items():
        config = tomllib.loads((folder / "node.toml").read_text())
        assert (config["site"], config["server"], config["share-images"]) == (name, "fl.example.org:8443", 0)
        assert (
            yaml.safe_load((folder / "compose.yaml").read_text())["services"]["site"]["command"][0] == "site"
        )
    assert yaml.safe_load((kit / "server/compose.yaml").read_text())["services"]["server"]["ports"] == [
        "8443:8443"
    ]

    authority, leaf = (
        x509.load_pem_x509_certificate((kit / f).read_bytes())
        for f in ("sites/7/ca.crt", "server/server.crt")
    )
    verifier = PolicyBuilder().store(Store([authority])).build_server_verifier(x509.DNSName("fl.example.org"))
    assert verifier.verify(leaf, []) == [leaf, authority]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--site", "Graz"), "two sites or more"),
        (("--site", "Graz", "--site", " Graz "), "names Graz twice"),
        ((*TWO, "--host", "https://a.org"), "no https:// before it"),
        ((*TWO, "--port", "8000"), "another than --control-port"),
        ((*TWO, "--connection", "a b"), "connection = 'a b' is not valid"),
        ((*TWO, "--key", "Gras=own.pub"), "Unknown site 'Gras'"),
        ((*TWO, "--key", "own.pub"), "as in --key Graz=graz.pub"),
        ((*TWO, "--key", "Graz=own"), "is a private key"),
        ((*TWO, "--key", "Graz=none.pub"), "Cannot read none.pub"),
        ((*TWO, "--key", "Graz=own.pub", "--key", "Linz=own.pub"), "have the same key"),
    ],
)
def test_bad_input_writes_no_kit(command, tmp_path, arguments, message):
    private, public = keys.site_keys()
    (tmp_path / "own").write_bytes(private)
    (tmp_path / "own.pub").write_text(public)
    status, _, errors = command("kit", "kit", "--host", "a.org", *arguments)
    assert status == 2 and message in errors and not (tmp_path / "kit").exists()


def test_a_kit_is_never_overwritten_and_its_folders_are_checked(command, tmp_path):
    assert command("kit", "kit", "--host", "a.org", *TWO)[0] == 0
    before, graz = snapshot(tmp_path / "kit"), tmp_path / "kit" / "sites" / "graz"
    assert "new keys would lock its sites out" in command("kit", "kit", "--host", "a.org", *TWO)[2]
    assert "has no server.toml" in command("server", graz)[2]
    assert "has no node.toml" in command("site", "kit")[2]
    assert f"data-path leads to {graz / 'data'}, which does not exist" in command("site", graz)[2]
    assert snapshot(tmp_path / "kit") == before

    (graz / "data").mkdir()
    clean = read_site(graz)
    edit(
        graz / "node.toml", lambda text: "\ufeff" + text.replace("\n", "\r\n").replace('"data"', "'.\\data'")
    )
    assert read_site(graz) == clean


def test_an_unknown_connection_is_named_before_any_folder_is_made(command, tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flwr"))
    status, _, errors = command("train", "isic2018-cpu", "--out", "run", "--connection", "consortum")
    assert status == 2 and "Unknown Flower connection 'consortum'" in errors
    assert not (tmp_path / "run").exists()


def test_a_site_is_added_and_revoked_and_the_others_keep_their_keys(tmp_path, command):
    api.kit(kit := tmp_path / "kit", host="::1", port=9443, sites=["Graz", "Linz"])
    before = read_server(kit / "server").sites
    assert command("kit", kit, "--add", "Graz!", "--revoke", "Linz")[0] == 0
    after = read_server(kit / "server").sites
    assert list(after) == ["Graz", "Graz!"] and after["Graz"] == before["Graz"]
    new = read_site(kit / "sites" / "graz-2", needs_data=False)
    assert (new.site, new.server) == ("Graz!", "[::1]:9443")
    for arguments, words in [
        (["--add", "Graz"], "add --revoke Graz"),
        (["--add", "graz"], "differ only in case"),
        (["--revoke", "Linz"], "Unknown site 'Linz'"),
        (["--add", "Wien", "--host", "other"], "Drop --host"),
        ([], "use --add or --revoke"),
    ]:
        status, _, err = command("kit", kit / "server", *arguments)
        assert status == 2 and words in err, err
    assert read_server(kit / "server").sites == after


def test_a_jobs_bundle_has_the_installed_digest_and_any_change_gives_another(tmp_path):
    workspace = Workspace()
    with workspace.filled("train", tiny(), tmp_path):
        digests = [bundle_digest(build_fab_from_disk(each)) for each in (workspace.app, ROOT)]
        for name, change in (("clients/site.py", "\n"), ("clients/new.py", "x = 1")):
            with (workspace.app / name).open("a") as file:
                file.write(change)
            digests.append(bundle_digest(build_fab_from_disk(workspace.app)))
        edit(
            workspace.app / "pyproject.toml", lambda text: text.replace("client_app:app", "client_app:other")
        )
        digests.append(bundle_digest(build_fab_from_disk(workspace.app)))
    assert digests[:2] == [installed_digest()] * 2 and len(set(digests)) == 4
