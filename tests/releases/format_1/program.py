"""A researcher's program, written against `api` and `extend` as commit e3fc02e documented them.

It must run unchanged on every later release, so never edit it. Run it in a copy of study/. Its arguments are
further settings for each job.
"""

import sys

import numpy as np
import torch

from iff_fcu_app import api
from iff_fcu_app.extend import FedAvg, Method, Section, TrainClient, Weights


class ProximalClient(TrainClient):
    def loss(self, model, images, labels):
        pairs = zip(model.parameters(), self.teacher.parameters(), strict=True)
        distance = sum((own - common).square().sum() for own, common in pairs)
        return super().loss(model, images, labels) + self.options.mu * distance


class Momentum(FedAvg):
    client = ProximalClient

    class Options(Section):
        mu: float = 0.01
        momentum: float = 0.1

    def __init__(self, federation, settings):
        super().__init__(federation, settings)
        self.velocity = 0

    def aggregate(self, weights: Weights, models) -> Weights:
        shares = self.shares(models)
        mean = sum(shares[site] * self.vector(model) for site, model in models.items())
        self.velocity = self.options.momentum * self.velocity + mean - self.vector(weights)
        return self.with_vector(self.average(models), self.vector(weights) + self.velocity)


class DistillingClient(TrainClient):
    def loss(self, model, images, labels):
        assert len(images) == self.settings.train.batch_size
        return (self.logits(model, images) - self.logits(self.teacher, images)).square().mean()

    def optimiser(self, model, learning_rate):
        return torch.optim.SGD(model.parameters(), learning_rate)


class Subtract(Method):
    needs = ("history", "leaving-site", "public-data")
    in_turn = True

    class Options(Section):
        share: float = 0.5
        local_steps: int = 2

    def forget(self, weights: Weights) -> Weights:
        assert self.leaving == "Graz" and self.sites == ["Leeds", "Linz", "Wien"]
        assert self.public_images().shape == (1, 8, 8, 3) and self.settings.recover.rounds == "auto"
        own = self.history.summed_update(self.leaving)
        assert self.history.first_update(self.leaving).keys() == own.keys()
        assert self.history.last_model(self.leaving).keys() == own.keys()
        noise = 1e-6 * np.random.default_rng(self.settings.seed).normal(size=len(self.vector(own)))
        step = noise - self.options.share * self.vector(own)
        models = self.fit(
            self.with_vector(weights, self.vector(weights) + step),
            [self.leaving],
            client=DistillingClient,
            learning_rate=0.01,
            steps=self.options.local_steps,
            teacher=self.initial,
        )
        return self.average(self.fit(models[self.leaving], self.sites))


def main(given):
    from pathlib import Path

    from PIL import Image

    Path("public").mkdir()
    Image.radial_gradient("L").save("public/a.png")
    found = api.inspect("study.toml", progress=False)
    assert isinstance(found, api.Inspection) and (found.images, found.refusal) == (96, None)

    training = [*given, "train.strategy=program.py:Momentum", "options.momentum.mu=0.02"]
    summary = api.train("study.toml", out="mine", overrides=training, progress=False)
    assert isinstance(summary, api.Summary) and summary.training.finished

    method, request = "program.py:Subtract", [*given, "unlearn.public-path=public"]
    comparison = api.compare("mine", sites="Graz", methods=[method], retrains=1, overrides=request)
    assert isinstance(comparison, api.Comparison)
    assert [row.model for row in comparison.rows] == ["origin", "retrain", "program:Subtract"]
    sweep = api.sweep(
        "mine", sites="Graz", methods=method, vary="options.subtract.share=0,1", overrides=request
    )
    assert [row.varied for row in sweep.rows[2:]] == [{"options.subtract.share": n} for n in (0, 1)]

    summary = api.unlearn("mine", site="Graz", method=method, reference="17", insist=True, overrides=request)
    row = summary.rows[-1]
    assert isinstance(row, api.Row) and row.macro_f1 == comparison.rows[-1].macro_f1
    assert (summary.forgotten, summary.requests[0].reference) == ("Graz", "17") and summary.leftovers

    audit = api.audit("mine", retrains=2, rounds=1, overrides=given).audit
    assert isinstance(audit, api.Audit) and all(isinstance(check, api.Check) for check in audit.checks)
    assert audit.retrains == 2 and audit.verdict in ("forgotten", "residue", "damaged", "inconclusive")

    summary = api.unlearn("mine", site="Leeds", patients=["P1"], method="finetune", overrides=given)
    assert summary.requests[-1].part == "1 patient"
    assert api.train_more("mine", to_round=5, overrides=given).further[0].finished
    assert api.report("mine", out="page.html").read_text().startswith("<!DOCTYPE html>")
    assert api.purge("mine").leftovers == api.status("mine").leftovers == []

    (prediction,) = api.predict("mine", "images/00.png")
    assert isinstance(prediction, api.Prediction) and abs(sum(prediction.probabilities.values()) - 1) < 1e-5
    assert set(api.kit("kit", host="fl.example.org", sites=["Graz", "Linz"])) == {"Graz", "Linz"}
    try:
        api.unlearn("mine", site="Paris")
    except api.InputError as error:
        assert isinstance(error, api.IffFcuError) and not isinstance(error, api.JobError)
        print("The program has run to its end.")


if __name__ == "__main__":
    main(sys.argv[1:])
