"""Gives a run folder of format 1 its chain. Its sites store their assignments in their next job."""

import secrets

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.files import RESTORE, now
from iff_fcu_app.core.store.manifest import FORMAT
from iff_fcu_app.core.store.request import RECORD
from iff_fcu_app.core.store.run_folder import RunFolder


def upgrade(run: RunFolder) -> None:
    """Put the folder on record as it is, unless it has a chain already. The caller must hold the run's lock.

    Raises:
        InputError: The folder contradicts its own records, which the chain would hide from then on.
    """
    manifest = run.manifest()
    if manifest.run_id:
        return
    check_format_1(run)
    if run.origin.finished and run.mismatch():  # a job was cut short after it had promoted its model
        run.restore_current()
    changes = {"run_id": secrets.token_hex(16), "upgraded": now(), "first_format": manifest.format}
    run.update_manifest(f"upgraded from format {manifest.format}", adopt=True, format=FORMAT, **changes)


def check_format_1(run: RunFolder) -> None:
    """Raise an InputError unless the models of a run without a chain are those that its requests name."""
    requests = run.requests()
    for folder in run.path.glob("requests/*/result.json"):
        if not folder.with_name(RECORD).exists():
            raise InputError(f"{folder.with_name(RECORD)} is missing. {RESTORE}")
    for request in requests:
        named = [(request.checkpoint, request.record.model_after)]
        if request.number in [served.number for served in run.served()]:
            named.append((run.timeline(request.leaving).latest_model(), request.record.model_before))
        for checkpoint, digest in named:
            if digest and checkpoint.has_model and checkpoint.digest() != digest:
                raise InputError(
                    f"{checkpoint.folder}/model.safetensors is not the model that request {request.number} "
                    f"has on record. {RESTORE}"
                )
    if mismatch := run.mismatch(resuming=True):
        raise InputError(mismatch)
