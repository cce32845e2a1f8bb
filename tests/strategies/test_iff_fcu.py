import copy
import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional

from iff_fcu_app import api
from iff_fcu_app.core.messages import unpack_call, unpack_reply
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.ml.batches import shuffled_rows
from tests.support import plain
from tests.support.helpers import FIXED, do, model_bytes, open_sites, snapshot, tiny
from tests.support.plain import fuse

pytestmark = pytest.mark.usefixtures("brief_audit")


def unlearning_step(grid):
    (exchange,) = [exchange for exchange in grid.exchanges if exchange.client.endswith("IffFcuClient")]
    return exchange


def test_the_local_step_equals_a_plain_loop_of_the_papers_formulas(origin, trained):
    step = unlearning_step(do("unlearn", trained, *FIXED))
    options, forget, pool = (
        tiny(*FIXED).unlearn,
        open_sites(tiny())[0].train.images,
        step.arrays["pool"]["images"],
    )
    frozen, downgraded = plain.load(origin).eval(), plain.load(origin, "initial.safetensors").eval()
    model = copy.deepcopy(frozen).train()
    optimiser = torch.optim.Adam(model.parameters(), options.learning_rate)
    first, second, mixing = np.random.default_rng(unpack_call(step.call)[1]["seed"]).spawn(3)
    forget_rows, pool_rows = shuffled_rows(len(forget), 16, first), shuffled_rows(len(pool), 16, second)

    for number in (1, 2, 3):
        coin, lam = mixing.random(16) < options.p_mixup, mixing.beta(options.alpha, options.alpha, 16)
        lam = torch.tensor(np.where(coin, lam, 1)).float().view(-1, 1, 1, 1)
        x = lam * plain.normalise(origin, forget[next(forget_rows)])
        x += (1 - lam) * plain.normalise(origin, pool[next(pool_rows)])
        z, *anchors = (m.forward_features(x).mean((2, 3)) for m in (model, downgraded, frozen))
        logits = torch.stack([functional.cosine_similarity(z, a.detach()) for a in anchors], 1) / options.tau
        loss = functional.cross_entropy(logits, torch.zeros(16, dtype=torch.long))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if number in (2, 3):  # every second step, and the last
            for parameter, original in zip(model.parameters(), frozen.parameters(), strict=True):
                if parameter.ndim == 4:
                    parameter.data = fuse(parameter.data, original.data, options.fgmp_ratio)

    reply = unpack_reply(step.reply)
    assert reply.metrics["loss"] == pytest.approx(loss.item(), abs=1e-4)
    expected, start = (torch.cat([p.detach().flatten() for p in m.parameters()]) for m in (model, frozen))
    got = torch.cat([torch.tensor(reply.weights[name]).flatten() for name, _ in model.named_parameters()])
    # By norm, since Adam turns the rounding of a few near-zero gradients into whole steps.
    assert (got - expected).norm() < 0.01 * (expected - start).norm()


def test_unlearning_moves_features_from_the_trained_to_the_downgraded_model(origin, trained, tmp_path):
    short = unpack_reply(unlearning_step(do("unlearn", trained, *FIXED, "unlearn.steps=1")).reply).metrics
    twin = shutil.copytree(origin, tmp_path / "twin")
    long = unpack_reply(
        unlearning_step(do("unlearn", twin, *FIXED, "unlearn.steps=40", "unlearn.insist=true")).reply
    ).metrics
    gaps = [each["cosine_to_downgraded"] - each["cosine_to_trained"] for each in (short, long)]
    assert gaps[1] > max(gaps[0], 0)


@pytest.mark.parametrize("form", [(), FIXED], ids=["default", "fixed"])
def test_iff_fcu_without_mixup_is_fcu(origin, tmp_path, form):
    models = []
    for override in (
        "unlearn.method=fcu",
        "unlearn.p-mixup=0",
        "unlearn.p-mixup=0.5",
        "unlearn.fgmp=released",
    ):
        run = shutil.copytree(origin, tmp_path / override)
        do("unlearn", run, *form, override)
        models.append(model_bytes(run))
    assert models[0] == models[1] and len(set(models)) == 3


def test_retrain_is_fedavg_on_the_remaining_sites(trained):
    do("unlearn", trained, "unlearn.method=retrain", "unlearn.site=site-2")
    first, _, third = open_sites(tiny())
    plain.assert_same_model(trained, plain.fedavg(trained, tiny(), [first, third]))


@pytest.mark.parametrize("method", ["iff-fcu", "finetune"])
def test_no_earlier_batchnorm_statistic_survives_even_without_recovery(origin, trained, method):
    run = RunFolder(trained)
    marked = {k: np.full_like(v, 1e6) if "running_mean" in k else v for k, v in run.origin.model().items()}
    run.origin.finish(marked, run.origin.result())
    grid = do("unlearn", trained, f"unlearn.method={method}", "recover.rounds=0")

    # The first layer's statistics, from the remaining sites' images by hand.
    model, means, sizes = plain.load(trained), [], []
    calls = {e.site: unpack_call(e.call)[1] for e in grid.exchanges[::-1] if e.client == "RecalibrateClient"}
    for site in open_sites(tiny())[1:]:
        rows = shuffled_rows(len(site.train), 16, np.random.default_rng(calls[site.name]["seed"]))
        images = plain.normalise(trained, site.train.images[np.concatenate([next(rows), next(rows)])])
        means.append(model.conv1(images).mean((0, 2, 3)).detach().numpy())
        sizes.append(len(site.train))
    np.testing.assert_allclose(model.bn1.running_mean, np.average(means, axis=0, weights=sizes), atol=1e-5)
    assert max(np.abs(array).max() for array in run.current_model().values()) < 1e3


@pytest.mark.parametrize("form", [(), FIXED], ids=["default", "fixed"])
def test_the_leaving_site_sends_none_of_its_batchnorm_statistics(trained, form):
    step = unlearning_step(do("unlearn", trained, *form))
    sent, returned = step.arrays["model"], unpack_reply(step.reply).weights
    changed = {name for name in sent if not np.array_equal(sent[name], returned[name])}
    assert changed and not any("running" in name or "tracked" in name for name in changed)


@pytest.mark.parametrize("size", [1, 21, 10_000])
def test_the_pool_holds_distinct_training_images_of_the_other_sites_and_is_not_stored(trained, size):
    grid = do("unlearn", trained, f"unlearn.pool-size={size}")
    pool = [image.tobytes() for image in unlearning_step(grid).arrays["pool"]["images"]]
    others = [{image.tobytes() for image in site.train.images} for site in open_sites(tiny())[1:]]
    total = sum(map(len, others))
    assert len(set(pool)) == len(pool) == min(size, total)
    assert set(pool) <= set.union(*others)
    assert abs(len(others[0] & set(pool)) - len(pool) * len(others[0]) / total) <= 1
    stored = b"".join(snapshot(trained).values())
    assert not any(image in stored for image in pool[:20])


@pytest.mark.parametrize("method", ["iff-fcu", "retrain"])
def test_a_removed_site_takes_no_part_in_a_later_request(trained, method):
    do("unlearn", trained)
    first = RunFolder(trained).current_model()
    grid = do("unlearn", trained, "unlearn.site=site-3", f"unlearn.method={method}")
    (roll_call,) = [exchange for exchange in grid.exchanges if exchange.site == "site-1"]
    assert unpack_reply(roll_call.reply).metrics == {"name": "site-1", "position": 0, "sites": 3}
    if method == "iff-fcu":
        np.testing.assert_equal(next(e for e in grid.exchanges if e.kind == "train").arrays["model"], first)
    summary = api.status(trained)
    assert [site.removed for site in summary.sites] == [True, False, True]
    assert summary.forgotten == "site-3"


def test_reference_retrains_differ_and_the_table_shows_their_mean(tmp_path):
    grid = do("run", tmp_path, "audit.retrains=2", "unlearn.method=retrain")
    (request,) = RunFolder(tmp_path).served()
    retrains = RunFolder(tmp_path).retrains(request.record.remaining).finished()
    assert len({model_bytes(checkpoint.folder) for checkpoint in [request.checkpoint, *retrains]}) == 3
    assert model_bytes(tmp_path) == model_bytes(request.checkpoint.folder)
    assert sum(e.site == "site-1" and e.kind == "train" for e in grid.exchanges) == 2  # Origin's rounds

    matrices = [np.array(checkpoint.result().evaluation["site-1"]["train"]) for checkpoint in retrains]
    baseline = np.mean([100 - 100 * matrix.trace() / matrix.sum() for matrix in matrices])
    rows = api.status(tmp_path).rows
    assert [row.role for row in rows] == ["origin", "reference", "candidate"]
    assert [row.deviation for row in rows] == pytest.approx([row.error_forget - baseline for row in rows])
    assert rows[1].error_forget == pytest.approx(baseline)


def test_the_served_model_has_statistics_from_after_its_last_round(trained):
    grid = do("unlearn", trained, "unlearn.method=finetune", "recover.rounds=1")
    of_sites = [exchange for exchange in grid.exchanges if exchange.kind == "train"]
    last = of_sites[4:6]  # after a recalibration and a round, and before the audit's own recalibration
    assert [exchange.client for exchange in last] == ["RecalibrateClient"] * 2
    sizes = [len(site.train) for site in open_sites(tiny())[1:]]
    mean = np.average([exchange.returned["bn1.running_mean"] for exchange in last], axis=0, weights=sizes)
    np.testing.assert_allclose(RunFolder(trained).current_model()["bn1.running_mean"], mean, atol=1e-6)
