"""What `--method auto` stands for: the best measured way that the run and the leaving sites allow."""

from collections.abc import Collection

from iff_fcu_app.core import events, registry
from iff_fcu_app.core.config import AUTO, Settings
from iff_fcu_app.core.store.request import join_names
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.planning.requirements import unmet_need


def choose_method(settings: Settings, run: RunFolder, online: Collection[str]) -> tuple[Settings, str | None]:
    """The settings of the method that is to run and, if it was chosen here, the reason."""
    if not registry.find("method", settings.unlearn.method).chooses_method:
        return settings, None
    applied, reason = _best(settings, run, online)
    events.note(f"The method is {applied.unlearn.method}. {reason}")
    return applied, reason


def _best(settings: Settings, run: RunFolder, online: Collection[str]) -> tuple[Settings, str]:
    ledger = settings.changed("unlearn", method="ledger")
    of_part = not run.manifest().sites.keys() >= set(settings.leaving)
    if not (lack := unmet_need(ledger, run, of_part)):
        return ledger, "The run has the history for it, and it needs nothing from the leaving site."
    lack = lack.rpartition(" Choose another")[0] or lack
    if absent := [site for site in settings.leaving if site not in online]:
        reason = f"{lack} iff-fcu needs {join_names(absent)} online."
        return settings.changed("unlearn", method="retrain"), reason
    local = settings.changed("unlearn", method="iff-fcu", retain_source="local", learning_rate=AUTO)
    return local, f"{lack} iff-fcu finds its own strength, and mixes in local images, so none leaves a site."
