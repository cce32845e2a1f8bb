"""Has the remaining sites tally the models' answers on their test images."""

import json
from collections import defaultdict

import numpy as np

from iff_fcu_app.core import events
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.messages import Reply, Scalars, to_record
from iff_fcu_app.core.resampled import Resampled
from iff_fcu_app.core.store.files import write_record
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.subgroups import check_size, divisions
from iff_fcu_app.core.tallies import Sums, Tally, scale_of
from iff_fcu_app.jobs.evaluation.pool import Pool, models_to_score
from strategies.transport.federation import Federation

EVALUATION_CLIENT = "clients.evaluation:EvaluationClient"


def evaluate_at_sites(federation: Federation, settings: Settings, run: RunFolder) -> None:
    """Evaluate the current model of `run`, and write the result and its page into the run folder.

    The first exchange finds the range of each class's scores, so that the second has histograms that fit.
    """
    sites = [name for name, record in federation.sites.items() if any(record.counts["test"])]
    if not sites:
        raise InputError("No remaining site has a test image. Name a table of other images to evaluate on.")
    arrays = {name: to_record(model.model()) for name, model in models_to_score(run).items()}

    def ask(config: Scalars) -> dict[str, Reply]:
        return federation.exchange(
            federation.message(site, "evaluate", EVALUATION_CLIENT, config, arrays) for site in sites
        )

    events.progress("Evaluating", 0, 2)
    first = ask({}) if federation.task.annotation == "class" or divisions(settings) else {}
    answers = [
        {key: json.loads(str(text)) for key, text in reply.metrics.items()} for reply in first.values()
    ]
    subgroups = 0
    for division in divisions(settings):
        names = {name for answer in answers for name in answer["subgroups"][division.column]}
        division.check_count(names)
        subgroups += len(names)
    check_size(subgroups, federation.task)
    events.progress("Evaluating", 1, 2)

    kind: type[Sums] = Resampled
    scales = dict.fromkeys(arrays, np.empty(0))
    if federation.task.annotation == "class":
        kind, scales = (
            Tally,
            {name: scale_of(np.sum([each[name] for each in answers], axis=0)) for name in arrays},
        )
    pool = Pool(run, settings)
    for site, reply in ask({name: json.dumps(scale.tolist()) for name, scale in scales.items()}).items():
        tallies: dict[str, dict[tuple[str, str], Sums]] = defaultdict(dict)
        for key, content in reply.metrics.items():
            model, column, name = json.loads(key)
            assert isinstance(content, bytes)
            tallies[model][column, name] = kind.from_bytes(content)
        pool.add(site, tallies)
    warnings = []
    if settings.model.checkpoint:
        warnings.append(
            "The first model was trained elsewhere. If it saw these images, the scores are too high."
        )
    write_record(run.evaluation, pool.write(run.evaluation.with_suffix(".html"), None, warnings))
    events.progress("Evaluating", 2, 2)
