"""Resolves `--method auto` to the best measured method that the run and the leaving sites allow."""

from collections.abc import Collection

from iff_fcu_app.core import events, registry
from iff_fcu_app.core.config import AUTO, Settings, short_name
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.request import join_names
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.planning.requirements import needs_of, unmet_need, why_no_sums


def choose_method(settings: Settings, run: RunFolder, online: Collection[str]) -> tuple[Settings, str | None]:
    """Return the settings of the method that is to run, and the reason if `auto` chose that method.

    Args:
        settings: The request's settings. They come back unchanged unless a method has to be chosen.
        run: The run folder.
        online: The names of the sites and parts that can take part, or that have nothing to unlearn.

    Raises:
        InputError: The method needs images that are gone, and the operator has named it.
    """
    absent = [name for name in settings.leaving if name not in online]
    check_can_do_without(settings, absent)
    is_auto = registry.find("method", settings.unlearn.method).chooses_method
    if not (is_auto or (absent and "leaving-site" in needs_of(settings))):
        return settings, None
    applied, reason = _best_method(settings, run, online)
    if not is_auto:
        reason = f"{short_name(settings.unlearn.method)} needs images that have been deleted. {reason}"
    events.note(f"The method is {applied.unlearn.method}. {reason}")
    return applied, reason


def check_can_do_without(settings: Settings, absent: Collection[str]) -> None:
    """Refuse a method that the operator has named, if it needs the images of the `absent` parts."""
    if absent and "leaving-site" in needs_of(settings) and not settings.unlearn.fall_back:
        raise InputError(
            f"{short_name(settings.unlearn.method)} needs the images that it unlearns, and some of them have "
            "been deleted or changed. Use --method auto or --method retrain, which do without them."
        )


def _best_method(settings: Settings, run: RunFolder, online: Collection[str]) -> tuple[Settings, str]:
    """Return the first of exact, ledger, iff-fcu and retrain that can run, with the reason."""
    exact = settings.changed("unlearn", method="exact")
    if not unmet_need(exact, run):
        return exact, "The backbone is frozen, so the head can be solved again without the removed images."
    lack = why_no_sums(settings, run)
    if not lack:
        ledger = settings.changed("unlearn", method="ledger")
        # Only the older forms of the ledger, which the options may ask for, have further needs.
        of_part = any(name not in run.timeline().site_names() for name in settings.leaving)
        lack = unmet_need(ledger, run, of_part)
        if not lack:
            return ledger, "The run has the history for it, and it needs nothing from the leaving site."
    else:
        lack = f"ledger needs the sites' summed updates, but {lack}"
    lack = lack.rpartition(" Choose another")[0] or lack  # the reason without its remedy
    if absent := [site for site in settings.leaving if site not in online]:
        reason = f"{lack} iff-fcu needs {join_names(absent)} online."
        return settings.changed("unlearn", method="retrain"), reason
    local = settings.changed("unlearn", method="iff-fcu", retain_source="local", learning_rate=AUTO)
    return local, f"{lack} iff-fcu finds its own strength, and mixes in local images, so none leaves a site."
