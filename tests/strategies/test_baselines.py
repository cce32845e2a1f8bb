"""Each rival's update rule, against its formula in float64 and a plain PyTorch loop."""

import copy
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm as normal
from torch.nn import functional

from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.public import public_images
from iff_fcu_app.ml.batches import shuffled_rows
from iff_fcu_app.ml.unlearning.distillation import distil
from iff_fcu_app.ml.unlearning.quantiser import dead_zone
from strategies.fedosd import _orthogonal
from tests.support import plain
from tests.support.helpers import EQUIPPED, do, model_bytes, open_sites, tiny

pytestmark = pytest.mark.usefixtures("brief_audit")

LEAVING, REMAINING = "site-2", ("site-1", "site-3")
norm = np.linalg.norm


def trainable(weights):
    return [name for name in sorted(weights) if "running" not in name and "tracked" not in name]


def flat(weights):
    return np.concatenate([np.asarray(weights[name], np.float64).ravel() for name in trainable(weights)])


def of_module(model):
    return flat({name: tensor.detach().numpy() for name, tensor in model.named_parameters()})


def update(exchange):
    return flat(exchange.returned) - flat(exchange.arrays["model"])


def assert_same_step(got, expected, start, tolerance=1e-4):
    """Relative to the way that was covered, so that doing nothing cannot pass."""
    assert norm(got - expected) < tolerance * norm(expected - start)


class Request:
    """Serves one, and sorts its exchanges."""

    def __init__(self, run, method, *overrides):
        self.run, self.origin = run, RunFolder(run).origin.model()
        self.sites = {site.name: site for site in open_sites(tiny(*EQUIPPED))}
        exchanges = do("unlearn", run, *EQUIPPED, f"unlearn.method={method}", *overrides).exchanges
        steps = [exchange for exchange in exchanges if exchange.kind == "train"]
        end = next(n for n, exchange in enumerate(steps) if exchange.client == "RecalibrateClient")
        self.steps, self.forgotten = steps[:end], flat(steps[end].arrays["model"])
        self.recovery = [exchange for exchange in steps if "validate" in exchange.config]

    def shares(self, names):
        sizes = np.array([len(self.sites[name].train) for name in names])
        return dict(zip(names, sizes / sizes.sum(), strict=True))

    def model(self, weights):
        model = plain.load(self.run)
        model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        return model

    def batches(self, exchange):
        data = self.sites[exchange.site].train
        rows = shuffled_rows(len(data), 16, np.random.default_rng(exchange.config["seed"]))
        for each in islice(rows, exchange.config["steps"]):
            yield plain.normalise(self.run, data.images[each]), torch.tensor(data.labels[each])

    def check_local_step(self, exchange, loss, optimiser, rate):
        model = self.model(exchange.arrays["model"]).train()
        start, optimiser = of_module(model), optimiser(model.parameters(), rate)
        for images, labels in self.batches(exchange):
            optimiser.zero_grad()
            loss(model(images), images, labels).backward()
            optimiser.step()
        # Adam turns the rounding of a few near-zero gradients into whole steps.
        assert_same_step(flat(exchange.returned), of_module(model), start, 0.01)


def rounds_of(training, site):
    return [e for e in training[1] if (e.site, e.kind) == (site, "train")]


def test_federaser_keeps_the_old_lengths_and_takes_the_new_directions(training, equipped):
    request = Request(equipped, "federaser", "options.federaser.interval=2")
    shares, initial = request.shares(REMAINING), flat(RunFolder(equipped).initial_weights())
    first = initial + sum(q * update(rounds_of(training, site)[0]) for site, q in shares.items())
    assert [(e.site, e.config["steps"]) for e in request.steps] == [(site, 1) for site in REMAINING]
    expected = first.copy()
    for new in request.steps:  # of four rounds, the third is replayed
        assert_same_step(flat(new.arrays["model"]), first, initial)
        old, parts = rounds_of(training, new.site)[2], []
        for name in trainable(request.origin):
            was, now = (np.float64(e.returned[name]) - e.arrays["model"][name] for e in (old, new))
            parts.append(norm(was) * now.ravel() / (norm(now) or 1))
        expected += shares[new.site] * np.concatenate(parts)
    assert_same_step(request.forgotten, expected, first)


def test_federaser_that_replays_one_round_is_that_round_without_the_site(training, equipped):
    request = Request(equipped, "federaser", "options.federaser.interval=4")
    expected = sum(q * flat(rounds_of(training, s)[0].returned) for s, q in request.shares(REMAINING).items())
    assert not request.steps
    assert_same_step(request.forgotten, expected, flat(RunFolder(equipped).initial_weights()))


def test_fukd_subtracts_the_sites_updates_and_distils_from_origin(training, equipped):
    request = Request(equipped, "fukd", "options.fukd.epochs=0")
    share = request.shares(list(request.sites))[LEAVING]
    subtracted = flat(request.origin) - share * sum(map(update, rounds_of(training, LEAVING)))
    assert_same_step(request.forgotten, subtracted, flat(request.origin))

    teacher, student = request.model(request.origin).eval(), request.model(request.origin).train()
    parameters = [tensor for _, tensor in sorted(student.named_parameters())]
    for tensor, part in zip(
        parameters, torch.tensor(request.forgotten).split([p.numel() for p in parameters]), strict=True
    ):
        tensor.data.copy_(part.view(tensor.shape))
    images, optimiser = public_images(tiny(*EQUIPPED), ()), torch.optim.Adam(parameters, 1e-3)
    rows = shuffled_rows(30, 16, np.random.default_rng(derive_seed(0, f"without {LEAVING}", "distil")))
    for each in islice(rows, 2):
        x = plain.normalise(equipped, images[each])
        p, q = (teacher(x) / 3).softmax(1).detach(), (student(x) / 3).softmax(1)
        optimiser.zero_grad()
        (9 * (p * (p / q).log()).sum(1).mean()).backward()
        optimiser.step()
    distilled = Request(equipped, "fukd")
    assert len(images) == 30 and not distilled.steps
    assert_same_step(distilled.forgotten, of_module(student), subtracted, 0.01)


def test_the_server_distils_without_the_gpu_that_the_sites_use(equipped, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    run, images = RunFolder(equipped), public_images(tiny(*EQUIPPED), ())
    job = (run.initial_weights(), run.origin.model(), images, run.spec())
    options = {"epochs": 1, "temperature": 3, "seed": 0}
    options["optimiser"] = lambda model: torch.optim.SGD(model.parameters(), 0.1)
    cpu, cuda = (distil(*job, tiny(f"compute.device={name}"), **options) for name in ("cpu", "cuda"))
    assert np.array_equal(flat(cpu), flat(cuda)) and not np.array_equal(flat(cpu), flat(job[0]))


@pytest.mark.parametrize(("radius", "threshold"), [(1e-3, 1e6), (1 / 3, 0.02)])
def test_upga_ascends_inside_its_ball_until_it_is_far_enough(training, equipped, radius, threshold):
    options = (
        f"options.upga.radius={radius}",
        f"options.upga.threshold={threshold}",
        "options.upga.epochs=2",
    )
    request = Request(equipped, "upga", *options)
    (step,), share = request.steps, request.shares(list(request.sites))[LEAVING]
    own = flat(rounds_of(training, LEAVING)[-1].returned)
    reference = (flat(request.origin) - share * own) / (1 - share)
    assert_same_step(flat(step.arrays["model"]), reference, flat(request.origin), 1e-3)
    spec, delta = RunFolder(equipped).spec(), step.config["radius"]
    torch.manual_seed(0)
    random = of_module(timm.create_model(spec.architecture, **spec.arguments))
    assert delta == pytest.approx(radius * norm(reference - random), rel=0.02)

    model = request.model(step.arrays["model"]).train()
    centre, speed, taken = copy.deepcopy(model), dict.fromkeys(model.parameters(), 0), 0
    for images, labels in request.batches(step):
        gradients = torch.autograd.grad(functional.cross_entropy(model(images), labels), list(speed))
        scale, taken = min(1, 5 / torch.cat([g.flatten() for g in gradients]).norm()), taken + 1
        for tensor, gradient in zip(speed, gradients, strict=True):
            speed[tensor] = 0.9 * speed[tensor] + scale * gradient
            tensor.data += 0.01 * speed[tensor]
        shrink = min(1, delta / norm(of_module(model) - reference))
        for tensor, middle in zip(model.parameters(), centre.parameters(), strict=True):
            tensor.data = middle.data + shrink * (tensor.data - middle.data)
        if norm(of_module(model) - own) ** 2 > norm(reference - own) ** 2 + threshold:
            break
    assert_same_step(request.forgotten, of_module(model), reference, 0.01)
    on_the_ball = norm(request.forgotten - reference) == pytest.approx(delta, rel=1e-3)
    assert (on_the_ball, 1 < taken < step.config["steps"]) == (radius < 0.1, radius > 0.1)


def test_mode_blends_in_the_degradation_model_which_guides_the_site(equipped):
    request = Request(equipped, "mode", "options.mode.momentum=0.9")
    degrading, first, second = request.steps[:2], request.steps[2:5], request.steps[5:]
    assert [e.site for e in request.steps] == [*REMAINING, *[LEAVING, *REMAINING] * 2]
    # A new model: neither Origin, nor the weights that it began with.
    others = (request.origin, RunFolder(equipped).initial_weights())
    assert all(norm(flat(degrading[0].arrays["model"]) - flat(other)) > 10 for other in others)

    def average(exchanges):
        shares = request.shares([e.site for e in exchanges])
        return sum(shares[e.site] * flat(e.returned) for e in exchanges)

    origin, degraded = flat(request.origin), average(degrading)
    assert_same_step(flat(first[0].arrays["model"]), 0.9 * origin + 0.1 * degraded, origin)
    assert_same_step(flat(second[0].arrays["model"]), average(first), flat(first[0].arrays["model"]))
    assert_same_step(request.forgotten, average(second), average(first))
    assert_same_step(flat(second[0].arrays["teacher"]), degraded, flat(degrading[0].arrays["model"]))
    teacher = request.model(first[0].arrays["teacher"]).eval()
    request.check_local_step(
        first[0], lambda z, x, y: functional.cross_entropy(z, teacher(x).argmax(1)), torch.optim.Adam, 1e-3
    )
    request.check_local_step(first[1], lambda z, x, y: functional.cross_entropy(z, y), torch.optim.Adam, 5e-6)


def most_probable(gradient, sigma, threshold):
    plus, minus = normal.sf((threshold - gradient) / sigma), normal.cdf((-threshold - gradient) / sigma)
    return np.argmax([minus, 1 - plus - minus, plus], axis=0) - 1


@given(st.floats(0.01, 1), st.floats(0, 2), st.floats(1e-6, 3), st.sampled_from([-1, 1]))
def test_ffmus_quantiser_gives_the_most_probable_value(sigma, threshold, size, sign):
    edge = dead_zone(sigma, threshold)
    if abs(size - edge) > 1e-6:
        assert most_probable(sign * size, sigma, threshold) == sign * (size > edge)


def test_ffmu_trains_on_quantised_gradients_and_only_recovers(tmp_path):
    options = (
        "train.strategy=ffmu",
        "options.ffmu.sigma=0.01",
        "options.ffmu.threshold=0.02",
        "options.ffmu.step=0.3",
    )
    steps = [e for e in do("train", tmp_path, *EQUIPPED, *options).exchanges if e.kind == "train"]
    request = Request(tmp_path, "ffmu", *options)
    assert not request.steps and {e.client for e in request.recovery} == {"QuantisedClient"}
    np.testing.assert_array_equal(request.forgotten, flat(request.origin))

    model = request.model(steps[0].arrays["model"]).train()
    start = of_module(model)
    for images, labels in request.batches(steps[0]):
        gradients = torch.autograd.grad(
            functional.cross_entropy(model(images), labels), list(model.parameters())
        )
        for tensor, gradient in zip(model.parameters(), gradients, strict=True):
            tensor.data -= 1e-3 * torch.tensor(most_probable(gradient.double().numpy(), 0.01, 0.02))
    assert_same_step(flat(steps[0].returned), of_module(model), start, 0.01)
    signs = most_probable(-np.mean([update(e) for e in steps[:3]], axis=0) / 2e-3, 0.01, 0.02)
    assert set(signs) == {-1, 0, 1}
    assert_same_step(flat(steps[3].arrays["model"]), start - 0.3 * 2e-3 * signs, start, 1e-3)


@pytest.mark.parametrize("negated", [["conv1.weight"], ["conv1.weight", "layer1.0.conv1.weight"]])
def test_not_negates_the_first_kernels_and_nothing_else(equipped, negated):
    request = Request(equipped, "not", f"options.not.layers={len(negated)}")
    expected = {name: -array if name in negated else array for name, array in request.origin.items()}
    np.testing.assert_array_equal(request.forgotten, flat(expected))


@pytest.mark.parametrize("mode", ["special", "regular"])
def test_puf_steps_against_an_ordinary_update(equipped, mode):
    request = Request(equipped, "puf", f"options.puf.mode={mode}", "options.puf.rate=2")
    steps, shares = {e.site: e for e in request.steps}, request.shares(list(request.sites))
    assert list(steps) == ([LEAVING] if mode == "special" else list(request.sites))
    if mode == "special":
        change = -2 * update(steps[LEAVING])
    else:
        change = sum(shares[site] * update(steps[site]) for site in REMAINING)
        change -= (2 / shares[LEAVING]) * shares[LEAVING] * update(steps[LEAVING])
    assert_same_step(request.forgotten, flat(request.origin) + change, flat(request.origin))
    request.check_local_step(
        steps[LEAVING], lambda z, x, y: functional.cross_entropy(z, y), torch.optim.Adam, 1e-3
    )


def test_puf_at_rate_zero_is_finetune(equipped):
    Request(equipped, "puf", "options.puf.rate=0", "options.puf.mode=special")
    neutral = model_bytes(equipped)
    Request(equipped, "finetune")
    assert model_bytes(equipped) == neutral


def test_fedquit_learns_from_a_teacher_with_the_true_logit_at_its_lowest(equipped):
    request = Request(equipped, "fedquit", "options.fedquit.learning-rate=1e-4")
    (step,), teacher = request.steps, request.model(request.origin).eval()

    def loss(logits, images, labels):
        z = teacher(images).detach()
        z[range(len(z)), labels] = z.min(1).values
        return (z.softmax(1) * (z.softmax(1) / logits.softmax(1)).log()).sum(1).mean()

    assert 0 <= 16 * step.config["steps"] - len(request.sites[LEAVING].train) < 16
    request.check_local_step(step, loss, torch.optim.Adam, 1e-4)
    np.testing.assert_array_equal(request.forgotten, flat(step.returned))


def test_fedosd_moves_at_right_angles_to_the_others_and_never_walks_back(equipped):
    request = Request(equipped, "fedosd", "options.fedosd.learning-rate=0.05", "recover.rounds=1")
    own, *others = request.steps[3:]  # the second of two rounds
    assert [e.site for e in request.steps] == [LEAVING, *REMAINING] * 2
    request.check_local_step(
        own, lambda z, x, y: -torch.log(1 - z.softmax(1)[range(16), y] / 2).mean(), torch.optim.SGD, 0.05
    )
    request.check_local_step(others[0], lambda z, x, y: functional.cross_entropy(z, y), torch.optim.SGD, 0.05)
    g, rows, start = (
        -update(own) / 0.05,
        -np.array([update(e) for e in others]) / 0.05,
        flat(own.arrays["model"]),
    )
    d = g - rows.T @ np.linalg.lstsq(rows.T, g)[0]
    assert_same_step(request.forgotten, start - 0.05 * d * norm(g) / norm(d), start, 1e-3)

    a = request.forgotten - flat(request.origin)
    pairs = [(u, u - (u @ a) / (a @ a) * a) for u in map(update, request.recovery)]
    expected = request.forgotten + np.mean([h * norm(u) / norm(h) for u, h in pairs], axis=0)
    assert_same_step(flat(RunFolder(equipped).current_model()), expected, request.forgotten)


def test_fedosds_projection_by_hand_with_dependent_and_zero_gradients():
    others = np.array([[2.0, 0, 0], [-1, 0, 0], [0, 0, 0]])
    np.testing.assert_allclose(_orthogonal(np.array([3.0, 4, 0]), others), [0, 5, 0], atol=1e-12)
    np.testing.assert_array_equal(_orthogonal(np.zeros(3), others), np.zeros(3))
    np.testing.assert_array_equal(_orthogonal(np.ones(3), 0 * others), np.ones(3))


def test_scratch_is_fedavg_without_the_site_for_the_rounds_of_a_recovery(equipped):
    do("unlearn", equipped, *EQUIPPED, "unlearn.method=scratch", "recover.rounds=2")
    first, _, third = open_sites(tiny(*EQUIPPED))
    plain.assert_same_model(
        equipped, plain.fedavg(equipped, tiny(*EQUIPPED, "train.rounds=2"), [first, third])
    )


SGD = ("train.strategy=benchmarks.variants:Sgd", "train.learning-rate=0.05", "train.rounds=1")


@pytest.mark.parametrize("method", ["mode", "fukd"])
def test_a_baseline_that_takes_the_trainings_rate_takes_its_optimiser_too(tmp_path, method):
    with mock.patch.object(torch.optim.Adam, "step") as adam_step:
        do("run", tmp_path, *EQUIPPED, *SGD, f"unlearn.method={method}", "recover.rounds=0")
    assert model_bytes(tmp_path) != model_bytes(tmp_path / "origin") and not adam_step.called
