"""A site's side of a request that removes only a part of its images."""

from clients.site import SiteClient
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.core.sites import ForgetSetQuery
from iff_fcu_app.data.selection import find_forget_set


class ForgetSetClient(SiteClient):
    """Finds the part (the forget set) that a request names among this site's images."""

    def get_properties(self, config: Scalars) -> Scalars:
        """Return the part that the query in `config` names, as `found`."""
        assert self.site_registry
        query = ForgetSetQuery.model_validate_json(str(config["query"]))
        found = find_forget_set(self.settings, self.site_registry, query, lambda *_: None)
        found = found.model_copy(update={"look_alikes": ("",) * len(found.look_alikes)})
        return {"found": found.model_dump_json()}
