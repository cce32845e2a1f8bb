"""Searches a run's records as someone would who wants a removed patient's diagnosis, and forges them."""

from iff_fcu_app.core.store.run_folder import RunFolder


def counts_by_class(value, site):
    """Every list of a site's training images by class that a JSON record has, or that its scores give."""
    if isinstance(value, list):
        return {found for each in value for found in counts_by_class(each, site)}
    if not isinstance(value, dict):
        return set()
    found = {found for each in value.values() for found in counts_by_class(each, site)}
    records = [value.get(site)]
    if isinstance(value.get("part"), dict):
        records += [value.get("rest") if value["part"].get("site") == site else None]
        records += [value.get("removed") if value["part"].get("name") == site else None]
    for record in (each for each in records if isinstance(each, dict)):
        counts = record["counts"]["train"] if "counts" in record else list(map(sum, record["train"]))
        found |= {tuple(counts)} if len(counts) > 1 else set()
    return found


def sign_again(run):
    """Puts a run's edited files on record, as someone could who holds the key."""
    RunFolder(run).update_manifest("edited by a test", adopt=True)
