"""A site's side of `evaluate`: histograms and counts of the models' answers on its test images."""

import hashlib
import json
from collections.abc import Iterable

import numpy as np
from flwr.common import NDArrays

from clients.site import SiteClient
from iff_fcu_app.core import tallies
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.core.resampled import resampled
from iff_fcu_app.core.subgroups import check_size, divisions
from iff_fcu_app.data.assignment import Assignment, column_of
from iff_fcu_app.data.dataset import TEST
from iff_fcu_app.data.fingerprints import UNKNOWN


class EvaluationClient(SiteClient):
    """Answers the two calls of an evaluation. No single image's answer leaves the site."""

    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """Return a loss of 0, the number of test images, and what `config` asks of each model in the call.

        Args:
            parameters: Is not used. The models come from `arrays`.
            config: In the first call it is empty, and the answer has each model's moments under its name, and
                the names of the `subgroups`. In the second it has each model's scale, and the answer has the
                tallies, each under the JSON of its model, its column and its subgroup. Outside
                classification, there are no moments, and the scales are empty.
        """
        test = self.site.splits["test"]
        subgroups = self._subgroups()
        answer: Scalars = {}
        if not config:
            answer["subgroups"] = json.dumps(
                {column: sorted(set(names)) for column, names in subgroups.items()}
            )
        # If the server knew the resamples, it could solve for single patients.
        seed = list(hashlib.sha256(b"resamples" + self.site.secret).digest())
        for name, weights in self.arrays.items():
            found: Iterable[tuple[tuple[str, str], tallies.Sums]] = ()
            if self.task.annotation == "class":
                logits = self.all_outputs(self.load(weights), test.images).numpy()
                if config:
                    scale = np.array(json.loads(str(config[name])))
                    found = tallies.of_subgroups(logits, test.labels, test.groups, subgroups, scale, seed)
                else:
                    answer[name] = json.dumps(tallies.moments(logits).tolist())
            elif config:
                by_image = self.task.stats_by_image(self.answers(self.load(weights), test))
                found = resampled(self.task, by_image, test.groups, subgroups, seed)
            answer |= {json.dumps([name, *key]): sums.to_bytes() for key, sums in found}
        return 0.0, len(test), answer

    def _subgroups(self) -> dict[str, list[str]]:
        """Return each test image's subgroup, for each column in `evaluate.by`."""
        wanted, allowed = divisions(self.settings), self.site.share_columns
        if not wanted:
            return {}
        for division in wanted:
            if allowed is not None and division.column.lower() not in [
                name.strip().lower() for name in allowed
            ]:
                raise InputError(
                    f"It does not share the column '{division.column}'. It must first list that in "
                    "share-columns, in its node config."
                )
        data = self.settings.data
        assignment = Assignment(data, self.settings.sites, self.site_registry, lambda *_: None)
        assert assignment.table
        rows = assignment.rows[self.name]
        was_read = assignment.table.entries["content"][assignment.entry_of[rows]] != UNKNOWN
        rows = rows[was_read & (assignment.split_of[rows] == TEST)]
        if not np.array_equal(assignment.dataset.labels.codes[rows], self.site.splits["test"].labels):
            raise InputError("Its data changed while the job ran. Repeat the command.")
        subgroups = {}
        for division in wanted:
            cells = column_of(assignment.dataset, data, division.column)
            subgroups[division.column] = division.subgroups([cells[row] for row in rows.tolist()])
        check_size(sum(len(set(names)) for names in subgroups.values()), self.task)
        return subgroups
