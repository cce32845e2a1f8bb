"""Methods and training Strategies from files outside the package."""

import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

from iff_fcu_app import api
from iff_fcu_app.core import registry
from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.strategies.test_baselines import Request
from tests.support import plain
from tests.support.grid import WatchedGrid
from tests.support.helpers import HEAD, ROOT, do, here, manual_code, model_bytes, open_sites, snapshot, tiny

pytestmark = pytest.mark.usefixtures("brief_audit")

FEDPROX = f"train.strategy={ROOT}/examples/fedprox.py:FedProx"


def test_the_example_is_the_manuals_and_follows_its_formula(equipped):
    assert manual_code("extending")[0] in (ROOT / "examples/npo.py").read_text()
    options = ("options.npo.beta=0.5", "options.npo.steps=3", "options.npo.learning-rate=1e-4")
    request = Request(equipped, f"{ROOT}/examples/npo.py:Npo", *options)
    (step,), teacher = request.steps, request.model(request.origin).eval()

    def loss(logits, images, labels):
        ratio = (logits.softmax(1) / teacher(images).softmax(1).detach())[range(16), labels]
        return 2 / 0.5 * torch.log(1 + ratio**0.5).mean()

    assert step.config["steps"] == 3
    request.check_local_step(step, loss, torch.optim.Adam, 1e-4)
    assert api.status(equipped).rows[-1].model == "npo:Npo"


def test_fedprox_is_fedavg_at_mu_zero(origin, tmp_path):
    do("train", tmp_path, FEDPROX, "options.fedprox.mu=0")
    assert model_bytes(tmp_path) == model_bytes(origin)


def test_fedprox_trains_origin_and_every_retrain_and_recovery(origin, tmp_path):
    settings, sites = (FEDPROX, "options.fedprox.mu=10"), open_sites(tiny())
    grid = do("run", tmp_path, *settings, "audit.retrains=1", "audit.rounds=1")
    assert {e.client for e in grid.exchanges if "validate" in e.config} == {"ProximalClient"}
    flat = [
        torch.cat([p.detach().flatten() for p in model.parameters()])
        for model in (
            plain.load(tmp_path, "origin/model.safetensors"),
            plain.fedavg(tmp_path, tiny(), sites, mu=10),
            plain.load(origin),
        )
    ]
    assert (flat[0] - flat[1]).norm() < 0.01 * (flat[0] - flat[2]).norm()
    with pytest.raises(api.InputError, match=r"options\.fedprox\.mu = 10"):
        api.unlearn(tmp_path, site="site-2", overrides=["options.fedprox.mu=1"])
    with pytest.raises(api.InputError, match=r"options\.fedprox\.mu cannot vary"):
        api.sweep(tmp_path, vary="options.fedprox.mu=1,2")


def test_a_training_of_ones_own_may_aggregate_otherwise(mine, tmp_path):
    mine(next(code for code in manual_code("extending") if "class Median" in code))
    grid = do("train", tmp_path / "run", "train.strategy=mine:Median", "train.rounds=1")
    biases = [e.returned["fc.bias"] for e in grid.exchanges if e.kind == "train"]
    assert RunFolder(tmp_path / "run").current_model()["fc.bias"].tolist() == [
        sorted(b)[1] for b in zip(*biases, strict=True)
    ]


def test_an_edited_training_stops_a_comparison_but_no_request(mine, tmp_path):
    mine(HEAD + "class Mine(FedAvg): pass")
    do("train", run := tmp_path / "run", "train.strategy=mine:Mine", "train.rounds=1")
    mine(HEAD + "class Mine(FedAvg): pass  # or another rule")
    with pytest.raises(api.InputError, match="mine:Mine has changed"):
        api.compare(run, sites="site-1")
    assert here(api.unlearn, run, site="site-1", method="finetune")[0].forgotten == "site-1"
    assert "Warning: The file of mine:Mine has changed" in next(run.glob("logs/*")).read_text()


def test_a_method_as_a_researcher_would_write_it(mine, trained, tmp_path):
    (tmp_path / "2nd-try.py").write_text(f"""{HEAD}
class Client(TrainClient):
    def loss(self, *batch):
        return self.options.lambda_ * super().loss(*batch)

class Mirror(Method):
    client = Client

    class Options(Section):
        lambda_: float = 1

    def forget(self, weights):
        (local,) = self.fit({{k: 1.0 * w for k, w in weights.items()}}, self.leaving).values()
        return {{k: w - 0.5 * (local[k] - w) for k, w in weights.items()}}
""")
    before = RunFolder(trained).current_model()["fc.weight"]
    grid = do("unlearn", trained, "unlearn.method=2nd-try.py:Mirror", "options.mirror.lambda=0")
    own, recalibrating = [e for e in grid.exchanges if e.kind == "train"][:2]
    assert own.client == "Client" and (recalibrating.arrays["model"]["fc.weight"] == before).all()


def test_a_name_is_found_where_it_was_written(tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab" / "mine.py").touch()
    (tmp_path / "lab" / "study.toml").write_text('[unlearn]\nmethod = "mine:Mine"\n')
    monkeypatch.chdir(tmp_path)
    found = {load_settings("lab/study.toml").unlearn.method}
    for name in ("lab/mine.py:Mine", "./lab/mine:Mine", "lab\\mine.py:Mine", f"{tmp_path}/lab/mine.py:Mine"):
        found.add(load_settings("digits", [f"unlearn.method={name}"]).unlearn.method)
    assert found == {f"{tmp_path}/lab/mine:Mine"}
    for name, located in (
        ("lab.mine:Mine", f"{tmp_path}/lab.mine:Mine"),
        ("installed:Mine", "installed:Mine"),
    ):
        assert load_settings("digits", [f"unlearn.method={name}"]).unlearn.method == located


def scaling(factor):
    return f"""{HEAD}
class Mine(Method):
    def forget(self, weights):
        return self.with_vector(weights, {factor} * self.vector(weights))
"""


def test_an_edit_of_the_file_redoes_a_trial_and_a_request_and_the_file_may_move(mine, trained, tmp_path):
    def models():
        here(api.compare, trained, sites="site-1", methods="mine:Mine", retrains=0)
        here(api.unlearn, trained, site="site-1", method="mine:Mine")
        return set(map(model_bytes, trained.glob("origin/trials/*"))), model_bytes(trained)

    mine(scaling(0.9))
    trials, first = models()
    assert trials == {first}
    mine(scaling(0.85))
    trials, second = models()
    assert trials == {first, second} and first != second

    del sys.modules["mine"]
    (tmp_path / "lab").mkdir()
    shutil.move(tmp_path / "mine.py", tmp_path / "lab")
    assert not here(api.unlearn, trained, site="site-1", method="lab/mine.py:Mine")[1].exchanges
    (tmp_path / "lab" / "mine.py").unlink()
    del sys.modules["mine"]
    assert here(api.audit, trained, rounds=1)[0].audit.rounds == 1


@pytest.mark.parametrize(
    ("code", "name", "words"),
    [
        ("", "yours:Mine", ["no module 'yours'", "FOLDER/yours.py:Mine"]),
        ("", "mine.py", ["Unknown method", "my_file.py:MyClass"]),
        ("x = (", "mine:Mine", ["Importing 'mine' failed", "SyntaxError"]),
        ("\nimport absent", "mine:Mine", ["line 2 of", "absent"]),
        (scaling(1), "mine:Mien", ["no class 'Mien'", "It has Mine."]),
        ("class Mine: pass", "mine:Mine", ["extends iff_fcu_app.extend.Method"]),
        (HEAD + "class Mine(Method): pass", "mine:Mine", ["lacks forget()"]),
        (scaling(1) + "    needs = ('history')", "mine:Mine", ["with the comma"]),
        (scaling(1) + "    needs = None", "mine:Mine", ["must be a tuple"]),
        (scaling(1).replace("Mine", "Puf"), "mine:Puf", ["built-in 'puf'", "Rename"]),
        (scaling(1) + "    needs = ('histroy',)", "mine:Mine", ["Did you mean 'history'"]),
        (scaling(1) + "    class Options: pass", "mine:Mine", ["must extend iff_fcu_app.extend.Section"]),
        (
            scaling(1) + "    class Options(Section): beta: float",
            "mine:Mine",
            ["options.mine.beta has no default"],
        ),
        ("", "./json.py:Mine", ["is taken by", "another name"]),
    ],
)
def test_a_fault_in_the_file_is_named_before_any_work(mine, command, trained, code, name, words):
    mine(code)
    before = snapshot(trained)
    status, out, err = command("unlearn", trained, "--site", "site-1", "--method", name)
    assert (status, out) == (2, "") and all(word in err for word in words), err
    assert snapshot(trained) == before


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("pass", "Mine.forget returned NoneType"),
        ("return {}", "Mine.forget returned missing or extra arrays"),
        ("return self.with_vector(weights, 1e300 * self.vector(weights))", "Mine.forget returned NaN"),
        ("self.history", "Add 'history' to its needs"),
        ("self.fit(weights, [self.leaving])", "Add 'leaving-site' to its needs"),
        (
            "self.fit(weights, self.sites, client=Broken)",
            r"site-2 failed: ZeroDivisionError in line 3 of .*mine\.py",
        ),
    ],
)
def test_a_fault_at_work_is_named_and_the_model_stays(mine, origin, trained, body, words):
    client = "class Broken(TrainClient):\n    def loss(self, *_): 1 / 0\n"
    mine(f"{HEAD}{client}class Mine(Method):\n    needs = ()\n    def forget(self, weights):\n        {body}")
    with pytest.raises(api.JobError, match=words):
        do("unlearn", trained, "unlearn.method=mine:Mine")
    assert model_bytes(trained) == model_bytes(origin)


def test_finite_weights_that_overflow_at_a_site_have_diverged(mine, trained):
    mine(scaling(1e30))
    row = here(api.compare, trained, sites="site-1", methods="mine:Mine", retrains=0)[0].rows[-1]
    assert (row.model, row.status) == ("mine:Mine", "diverged")


def test_a_method_of_ones_own_may_declare_that_it_replaces_the_weights(mine, trained, tmp_path):
    mine(scaling(0.5) + "    replaces_weights = True")
    do("unlearn", trained, "unlearn.method=mine:Mine", "unlearn.insist=true")
    (tmp_path / "mine.py").unlink()  # the record has the trait
    with pytest.raises(api.InputError, match="mine:Mine has replaced them"):
        api.unlearn(trained, site="site-2", method="ledger")


def test_a_class_may_keep_a_name_that_a_later_built_in_has_taken(mine, trained, tmp_path):
    mine(scaling(1).replace("Mine", "Exact") + "    class Options(Section): size: int = 1")
    do("unlearn", trained, f"unlearn.method={tmp_path}/mine:Exact", "options.exact.size=2")
    assert api.status(trained).shown.basis == "approximate"
    registry.check_tables(tiny("options.exact.size=2"), stored=["exact"])  # as a run's stored settings


def test_the_manuals_variant_of_iff_fcu_and_its_server_app_run(mine, trained, capsys):
    variant, server = (
        next(c for c in manual_code("extending") if text in c) for text in ("Pull", "ServerApp")
    )
    exec(server, scope := {})
    scope["main"](WatchedGrid(3), SimpleNamespace(run_config={"out": str(trained)}))
    assert capsys.readouterr().out.count("macro_f1") == 3

    mine(variant)
    do("unlearn", trained, "unlearn.method=mine:Pull", "unlearn.insist=true")
    details = RunFolder(trained).latest().checkpoint.result().details
    assert details["loss"] == pytest.approx(-details["cosine_to_downgraded"])
