"""Finds the part of this site that a request names, and answers with its fingerprints."""

from clients.site import SiteClient
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.core.sites import Selection
from iff_fcu_app.data.selection import select


class DivideClient(SiteClient):
    def get_properties(self, config: Scalars) -> Scalars:
        assert self.roster
        selection = Selection.model_validate_json(str(config["selection"]))
        part = select(self.settings.data, self.settings.sites, self.roster, selection, lambda *_: None)
        return {"part": part.model_dump_json()} if part else {}
