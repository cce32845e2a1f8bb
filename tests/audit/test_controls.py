"""Small, seeded forms of the benchmarks that test the audit against models whose true state is known."""

import pytest

from benchmarks import audit, forgetting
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
    candidates = ["finetune", "auto", "iff-fcu unlearn.retain-source=local"]
    models = forgetting.main([*words, *candidates, *THREE_SITES, "--memorise"])["site"]
    origin, retrain, finetune, *unlearned = (models[name][0] for name in ("origin", "retrains", *candidates))
    for probe in ("patch", "stripe", "blend", "twins", "habit"):
        assert origin[probe] > retrain[probe] + 10, probe
    assert origin["noise z"] > retrain["noise z"] and origin["own class"] > retrain["own class"]

    assert finetune["patch"] > 50 and finetune["twins"] > retrain["twins"] + 10
    assert finetune["verdict"] == "residue"
    for model in unlearned:
        assert all(model[trigger] < retrain[trigger] + 10 for trigger in ("patch", "stripe", "blend")), model
        assert abs(model["twins"] - retrain["twins"]) < 10 and abs(model["noise z"]) < 3, model
        assert model["macro-F1"] > retrain["macro-F1"] - 3, model


def test_the_benchmark_serves_the_patients_and_trains_further():
    words = ["digits", "--seeds", "0", "--retrains", "1", "--candidates", "retrain", "--requests", "patients"]
    models = forgetting.main([*words, "--later", *THREE_SITES, *flags("train.rounds=2")])["patients"]
    (retrained,) = models["retrain"]
    assert retrained["verdict"] == "forgotten" and "stripe later" in retrained
    assert retrained["trained on"] == models["retrains"][0]["trained on"] == 2 * 20 * 32 * 3  # the site stays
