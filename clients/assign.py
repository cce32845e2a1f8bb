"""A site's side of storing its assignment, which fixes each image's split and canary for good."""

import hashlib
import json

import numpy as np

from clients.site import SiteClient
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.data.acceptance import first_version, next_version
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.fingerprints import to_hex
from iff_fcu_app.data.preparation import prepare
from iff_fcu_app.data.site_store import SiteStore


class AssignClient(SiteClient):
    """Takes the data as it is now into the assignment of this machine's sites."""

    def get_properties(self, config: Scalars) -> Scalars:
        """Make the assignment's first version, or its next one.

        Args:
            config: Has the `phase` in which new images arrive. It also has, as JSON, the sites that are
                `joining`, and those whose splits have been `redrawn` since the training.

        Returns:
            The `version`, and the fingerprints of each site's `pictures`. A real site stores the assignment,
            and a simulated one returns its `file`.
        """
        settings, site_registry = self.settings, self.site_registry
        assert site_registry
        # What is only being audited may be gone, and its entries stay as they are.
        site_registry = site_registry.model_copy(update={"audited": ()}).without(
            json.loads(str(config["absent"]))
        )
        assignment = Assignment(settings.data, settings.sites, site_registry, lambda *_: None)
        preparation = prepare(assignment, lambda *_: None)
        store = SiteStore(site_registry.folder)
        if assignment.is_stored:
            table = next_version(preparation, int(config["phase"]))
        else:
            # In a simulation, one user has all the data, and so would have any key too.
            key = store.key() if settings.deployed else hashlib.sha256(site_registry.run_id.encode()).digest()
            phases = dict.fromkeys(json.loads(str(config["joining"])), int(config["phase"]))
            table = first_version(preparation, key, phases, json.loads(str(config["redrawn"])))

        entries = table.entries
        pictures = {site: to_hex(entries["picture"][table.at([site])]) for site in table.header.sites}
        for number, part in enumerate(table.header.parts):
            pictures[part] = to_hex(entries["picture"][np.equal(entries["part"], number)])
        answer: Scalars = {"version": table.version, "pictures": json.dumps(pictures)}
        if not settings.deployed:
            return answer | {"file": table.to_bytes()}
        store.save(table.version, table)
        return answer
