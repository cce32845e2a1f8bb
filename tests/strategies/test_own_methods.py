"""What a user's method can do: rounds, measurements, state, retain images, and changes to IFF-FCU."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional

from iff_fcu_app import api, extend
from iff_fcu_app.core.messages import to_record, to_weights, unpack_reply
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support import plain
from tests.support.grid import WatchedGrid
from tests.support.helpers import (
    HEAD,
    ROOT,
    do,
    interrupt,
    manual_code,
    model_bytes,
    open_sites,
    rounds_of,
    snapshot,
    tiny,
)

pytestmark = pytest.mark.usefixtures("brief_audit")

REQUEST = ("unlearn.site=site-2", "unlearn.insist=true", "recover.rounds=0")
SSD, SALUN = (f"unlearn.method={ROOT}/examples/{name.lower()}.py:{name}" for name in ("Ssd", "SalUn"))


def gradients(run, site):
    """Each batch's size, and the gradient of its mean loss, under Origin."""
    model = plain.load(run, "origin/model.safetensors").eval()
    for start in range(0, len(site.train), 16):
        images, labels = site.train.images[start : start + 16], site.train.labels[start : start + 16]
        loss = functional.cross_entropy(model(plain.normalise(run, images)), torch.tensor(labels))
        flat = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])
        yield len(labels), flat.double().numpy()


def flat(run, weights):
    return np.concatenate([weights[name].ravel() for name, _ in plain.load(run).named_parameters()])


@pytest.mark.parametrize("name", ["ssd", "salun"])
def test_an_example_has_under_50_lines_and_uses_only_what_is_public(name):
    code = (ROOT / "examples" / f"{name}.py").read_text()
    assert len(code.splitlines()) < 50 and "._" not in code and code.count("iff_fcu_app") == 1


def test_ssd_dampens_by_the_ratio_of_fisher_diagonals_and_leaves_batchnorm_alone(origin, trained):
    do("unlearn", trained, *REQUEST, SSD, "options.ssd.alpha=1.5", "options.ssd.lambda=0.8")
    sites = open_sites(tiny())
    sums = [sum(size * gradient**2 for size, gradient in gradients(trained, site)) for site in sites]
    whole, removed = sum(sums) / sum(len(site.train) for site in sites), sums[1] / len(sites[1].train)
    selected = removed > 1.5 * whole
    before, after = RunFolder(origin).current_model(), RunFolder(trained).current_model()
    expected = flat(origin, before)
    expected[selected] *= 0.8 * whole[selected] / removed[selected]
    assert 0.02 < selected.mean() < 0.9
    assert np.isclose(flat(origin, after), expected, rtol=1e-3, atol=1e-9).mean() > 0.999  # but for ties
    np.testing.assert_array_equal(after["bn1.running_var"], before["bn1.running_var"])
    result = RunFolder(trained).latest().checkpoint.result()
    assert result.compute == sum(len(site.train) for site in sites) and result.steered


def test_salun_moves_only_the_salient_half_and_its_brokered_images_reach_no_disk(origin, trained):
    grid = do("unlearn", trained, *REQUEST, SALUN, "options.salun.steps=2")
    sites = open_sites(tiny())
    saliency = np.abs(sum(size * gradient for size, gradient in gradients(trained, sites[1])))
    moved = flat(origin, RunFolder(trained).current_model()) != flat(
        origin, RunFolder(origin).current_model()
    )
    assert moved.mean() > 0.3 and saliency[moved].min() >= 0.99 * np.median(saliency)

    (step,) = (each for each in grid.exchanges if each.client == "SalUnClient" and each.kind == "train")
    retained = {
        image.tobytes(): label
        for site in sites[::2]
        for image, label in zip(site.train.images, site.train.labels, strict=True)
    }
    sent = step.arrays["retain"]
    assert [retained[image.tobytes()] for image in sent["images"]] == sent["labels"].tolist()
    assert sent["images"][0].tobytes() not in b"".join(snapshot(trained).values())


RETAINING = f"""{HEAD}
class Client(TrainClient):
    def loss(self, model, images, labels):
        retain_images, retain_labels = self.retain_batch()
        self.to_server |= {{"forget": labels, "retain": retain_labels, "side": retain_images.shape[-1]}}
        return super().loss(model, retain_images, retain_labels) - super().loss(model, images, labels)

class Mine(Method):
    def forget(self, weights):
        (model,) = self.fit(weights, [self.leaving], client=Client).values()
        results = self.results_of(self.leaving)
        assert set(results["forget"]) == {{3}} and 3 not in results["retain"] and results["side"] == 16
        return model
"""


def test_a_part_has_its_own_sites_other_images_and_a_whole_site_must_ask_for_some(mine, trained):
    mine(RETAINING)
    with pytest.raises(api.InputError, match="Add 'retain-data' to the needs"):
        do("unlearn", trained, *REQUEST, "unlearn.method=mine:Mine")
    api.rollback(trained, request=1)
    grid = do("unlearn", trained, *REQUEST, "unlearn.method=mine:Mine", "unlearn.classes=[3]")
    assert RunFolder(trained).latest() and "ShareImagesClient" not in {each.client for each in grid.exchanges}


def test_a_real_site_must_consent_before_its_images_serve_as_retain_images(clinic, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "salun", raising=False)  # another test may have imported a copy
    monkeypatch.syspath_prepend(ROOT / "examples")
    rows, nodes = clinic.read_text().splitlines(True), {}
    for site in ("Graz", "Zürich"):
        (table := clinic.with_name(f"{site}.csv")).write_text(
            "".join([rows[0], *(r for r in rows if site in r)])
        )
        nodes[site] = {"site": site, "data-path": str(table), "code-path": str(ROOT / "examples")}
    settings = ("data.format=table", "compute.connection=real", "unlearn.site=Graz", "train.rounds=1")
    do("train", tmp_path / "run", *settings, nodes=nodes)
    with pytest.raises(api.InputError, match="Zürich allows 0 of the 20"):
        do("unlearn", tmp_path / "run", *settings, SALUN, nodes=nodes)
    nodes["Zürich"]["share-images"] = 20  # which was a consent to unlabelled images
    with pytest.raises(api.InputError, match="Zürich must first set share-labels = true"):
        do("unlearn", tmp_path / "run", *settings, SALUN, nodes=nodes)
    assert not RunFolder(tmp_path / "run").requests()
    nodes["Zürich"]["share-labels"] = True
    do(
        "unlearn",
        tmp_path / "run",
        *settings,
        SALUN,
        "options.salun.steps=1",
        "unlearn.insist=true",
        nodes=nodes,
    )
    assert RunFolder(tmp_path / "run").latest().site == "Graz"


def test_the_rounds_of_a_method_are_logged_counted_and_resumed(mine, trained, tmp_path):
    (code,) = (each for each in manual_code("extending") if "(IterativeMethod)" in each)
    mine(code)
    settings = (*REQUEST, "unlearn.method=mine:Ascent", "options.ascent.rounds=3", "recover.rounds=1")
    twin = shutil.copytree(trained, tmp_path / "twin")
    grid = do("unlearn", trained, *settings, "report.tensorboard=true")
    own = [each for each in grid.exchanges if each.client == "AscentClient"]
    assert [each.config["weight"] for each in own] == pytest.approx([1, 1 / 2, 1 / 3])
    assert [unpack_reply(each.reply).metrics["steps_so_far"] for each in own] == [2, 4, 6]

    folder = trained / "requests" / "0001"
    log = [json.loads(line) for line in (folder / "forget-rounds.jsonl").read_text().splitlines()]
    assert [(line["round"], line["compute"]) for line in log] == [(1, 32), (2, 64), (3, 96)]
    assert [line["forget_loss"] for line in log] == [unpack_reply(e.reply).metrics["loss"] for e in own]

    interrupt("unlearn", twin, *settings, at=lambda e: e.config.get("weight") == 1 / 3)
    again = [each for each in do("unlearn", twin, *settings).exchanges if each.client == "AscentClient"]
    assert [unpack_reply(each.reply).metrics["steps_so_far"] for each in again] == [6]
    # So the curves change neither the model nor its cost.
    results = [RunFolder(run).latest().checkpoint.result() for run in (trained, twin)]
    assert model_bytes(twin) == model_bytes(trained) and results[0].compute == results[1].compute

    curves = EventAccumulator(str(folder)).Reload()
    assert [each.step for each in curves.Scalars("forget/error_forget")] == [1, 2, 3]
    (recovered,) = curves.Scalars("train/loss")
    assert recovered.value == pytest.approx(RunFolder(trained).latest().checkpoint.log()[0]["loss"])
    (calls,) = rounds_of(grid.exchanges)
    site, model = open_sites(tiny())[1], plain.load(trained).eval()
    sizes = [unpack_reply(each.reply).examples for each in calls]
    state = {n: np.average([e.returned[n] for e in calls], 0, sizes) for n in calls[0].returned}
    model.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
    wrong = model(plain.normalise(trained, site.train.images)).argmax(1).numpy() != site.train.labels
    assert curves.Scalars("train/error_forget")[0].value == pytest.approx(100 * wrong.mean())


def test_without_the_extra_tensorboard_is_refused_before_any_work(command, monkeypatch):
    monkeypatch.setattr("iff_fcu_app.jobs.planning.plan.find_spec", lambda name: None)
    status, _, err = command("train", "--out", "run", "--set", "report.tensorboard=true")
    assert status == 2 and "iff-fcu[tensorboard]" in err


@pytest.mark.parametrize(
    ("hook", "equivalent"),
    [
        ("def mixup(self, forget, retain, random): return forget", "unlearn.p-mixup=0"),
        ("def fgmp(self, model, trained): pass", "unlearn.fgmp-ratio=0"),
        (
            "def loss(self, z, trained, downgraded):\n"
            "        return softplus((cos(z, trained) - cos(z, downgraded)) / 2).mean()",
            "unlearn.tau=2",
        ),
    ],
)
def test_each_hook_of_iff_fcu_replaces_its_part(mine, origin, trained, tmp_path, hook, equivalent):
    mine(f"""{HEAD}from torch.nn.functional import cosine_similarity as cos, softplus
class Client(IffFcuClient):
    {hook}
class Mine(IffFcu):
    client = Client
""")

    def step(*settings):
        grid = WatchedGrid(3)
        method, *overrides = settings
        overrides += ["unlearn.learning-rate=1e-3", "recover.rounds=0"]
        strategy = extend.load_strategy(grid, trained, method=method, site="site-2", overrides=overrides)
        return flat(
            origin, to_weights(strategy.start(grid, to_record(RunFolder(origin).current_model())).arrays)
        )

    own, same, default = step("mine:Mine"), step("iff-fcu", equivalent), step("iff-fcu")
    assert np.linalg.norm(own - same) < 0.1 * np.linalg.norm(own - default)
