"""Finds the part of this site that a request names, and answers with its fingerprints."""

from clients.site import SiteClient
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.core.sites import ForgetSetQuery
from iff_fcu_app.data.selection import find_forget_set


class ForgetSetClient(SiteClient):
    def get_properties(self, config: Scalars) -> Scalars:
        assert self.site_registry
        query = ForgetSetQuery.model_validate_json(str(config["query"]))
        part = find_forget_set(
            self.settings.data, self.settings.sites, self.site_registry, query, lambda *_: None
        )
        return {"part": part.model_dump_json()} if part else {}
