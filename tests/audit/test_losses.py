"""Who pays for a request."""

import numpy as np
import pytest

from iff_fcu_app import api
from iff_fcu_app.audit.losses import describe, losses
from iff_fcu_app.core.metrics import over_sites
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.tasks.classification import Classification
from tests.support.helpers import do, here

CLASSES = ("normal", "tumour")
BLIND = """
from iff_fcu_app.extend import Method

class Mine(Method):
    recalibrates = False

    def forget(self, weights):
        weights["fc.bias"][{}] -= 100
        return weights
"""


def scored(**right):
    """Each site has 50 test images of each class, of which so many are classified rightly."""
    return {site: {"test": [[a, 50 - a], [50 - b, b]]} for site, (a, b) in right.items()}


def found(before, after, removed=()):
    return list(map(describe, losses(Classification(CLASSES), before, after, list(before), removed, 10)))


def test_a_class_and_a_site_that_have_lost_are_named_and_the_worst_comes_first():
    before, after = scored(A=(49, 49), B=(48, 48)), scored(A=(49, 18), B=(47, 46))
    assert found(before, after) == [
        "The sensitivity for tumour at A fell from 98% to 36%.",
        "The sensitivity for tumour fell from 97% to 64%.",
        "The accuracy at A fell from 98% to 67%.",
    ]
    assert found(after, before) == found(before, before) == found(before, after, ["tumour"]) == []


def test_two_equally_good_models_seldom_raise_the_alarm():
    random = np.random.default_rng(0)

    def model():
        return scored(**{site: random.binomial(50, 0.8, 2).tolist() for site in "ABCD"})

    assert np.mean([bool(found(model(), model())) for _ in range(300)]) <= 0.05


@pytest.mark.usefixtures("brief_audit")
def test_the_report_says_so_above_the_verdict_and_a_held_model_before_its_approval(mine, tmp_path, command):
    run = tmp_path / "run"
    do(
        "train",
        run,
        "data.max-images=900",
        "data.test-share=0.5",
        "sites.split=iid",
        "train.local-steps=25",
        "train.rounds=3",
    )
    evaluation = RunFolder(run).origin.result().evaluation
    best = int(np.diag(over_sites(evaluation, evaluation, "test")).argmax())
    mine(BLIND.format(best))
    request = {"site": "site-1", "method": "mine:Mine", "insist": True, "overrides": ["recover.rounds=0"]}
    summary, _ = here(api.unlearn, run, hold=True, **request)
    assert {(each.label, each.after) for each in summary.held.losses if each.label} == {
        (str(best), 0)
    } and not summary.losses
    assert api.approve(run, insist=True).losses == summary.held.losses
    assert f"The sensitivity for {best} fell" in command("status", run)[1]
    page = api.report(run).read_text()
    assert page.index(f"The sensitivity for {best} fell") < page.index('<section id="verdict"')
