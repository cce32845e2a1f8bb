"""Small, seeded forms of the benchmarks that test the audit against models whose true state is known."""

from unittest import mock

import pytest
from PIL import Image

from benchmarks import audit, figure, forgetting, side_by_side
from tests.support.helpers import flags

pytestmark = pytest.mark.slow
THREE_SITES = flags("sites.count=3", "sites.split=iid", "compute.device=cpu", "compute.precision=fp32")


@pytest.mark.parametrize("data", ["similar", "noisy"])
def test_a_retrain_is_not_refuted_for_how_its_images_were_split(data):
    words = ["digits", "--data", data, "--site", "site-1", "--seeds", "0", "1", "2", "--candidates"]
    verdicts = audit.main([*words, *THREE_SITES, *flags("train.rounds=3")])
    assert verdicts["independent"].total() == 3 and not verdicts["independent"]["residue"]


def test_auto_and_iff_fcu_remove_what_finetune_leaves_and_the_audit_refutes(full_width):
    words = ["digits", "--seeds", "0", "--retrains", "1", "--requests", "site", "--candidates"]
    candidates = ["finetune recover.rounds=3", "finetune", "auto", "iff-fcu unlearn.retain-source=local"]
    models = forgetting.main([*words, *candidates, *THREE_SITES, "--memorise"])["site"]
    origin, retrain, brief, finetune, auto, iff_fcu = (
        models[name][0] for name in ("origin", "retrains", *candidates)
    )
    for probe in ("patch", "stripe", "blend", "twins", "habit"):
        assert origin[probe] > retrain[probe] + 10, probe
    assert origin["noise z"] > retrain["noise z"] and origin["own class"] > retrain["own class"]

    # With the methods' compute, what `finetune` leaves of a trigger varies by tens of points with the CPU.
    assert brief["stripe"] > 30 and brief["twins"] > 65 and brief["verdict"] == "residue"
    assert finetune["noise z"] > 3 and finetune["verdict"] != "forgotten"
    for model in (auto, iff_fcu):
        assert all(model[trigger] < retrain[trigger] + 10 for trigger in ("stripe", "blend")), model
        assert abs(model["twins"] - 50) < 12 and abs(model["noise z"]) < 3, model
        assert model["macro-F1"] > retrain["macro-F1"] - 3, model
    # IFF-FCU now and then leaves the patch, as docs/benchmarks.md reports.
    assert auto["patch"] < retrain["patch"] + 10


def test_the_benchmark_serves_the_patients_and_trains_further():
    words = ["digits", "--seeds", "0", "--retrains", "1", "--candidates", "retrain", "--requests", "patients"]
    models = forgetting.main([*words, "--later", *THREE_SITES, *flags("train.rounds=2")])["patients"]
    (retrained,) = models["retrain"]
    assert retrained["verdict"] == "forgotten" and "stripe later" in retrained
    assert retrained["trained on"] == models["retrains"][0]["trained on"] == 2 * 20 * 32 * 3  # the site stays


def test_the_methods_side_by_side_keep_their_figures_for_the_plot(tmp_path, brief_audit):
    longer = "finetune recover.rounds=2"
    words = ["digits", "--keep", str(tmp_path), "--seeds", "0", "--retrains", "1", "--methods", "finetune"]
    words += ["--also", longer, *THREE_SITES, *flags("train.rounds=4", "train.local-steps=2")]
    words += flags("recover.rounds=1")
    models = side_by_side.main(words)
    assert list(models) == ["origin", "retrains", "finetune", longer]
    costs = [models[name][0]["cost"] for name in ("finetune", longer, "retrains")]
    assert costs[1] - costs[0] == pytest.approx(25, abs=1) and costs[2] == 100  # one round of four

    with mock.patch.object(side_by_side, "measure_seed", side_effect=AssertionError):
        assert side_by_side.main(words) == models
    figure.main([str(tmp_path), "--out", str(tmp_path / "plot.png")])
    assert Image.open(tmp_path / "plot.png").size == (1100, 500)
    assert [figure.label_of(name) for name in (longer, "fcu recover.rounds=auto")] == [
        longer,
        "fcu, automatic",
    ]
