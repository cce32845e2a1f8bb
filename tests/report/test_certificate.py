"""What the page tells a patient, and that anyone with the public key can check it."""

import base64
import hashlib
import html
import re
import shutil

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support.helpers import CLINIC_CLASSES, model_bytes
from tests.support.study import GRAZ, MARY, ZURICH

pytestmark = pytest.mark.usefixtures("brief_audit")


def read(study, number=1, **keywords):
    page = api.certificate(
        study.run, request=number, out=study.run.parent / "page.html", **keywords
    ).read_text()
    body = page.partition("<body>")[2].partition("</body>")[0]
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", body)).split())


def digest(folder):
    return hashlib.sha256(model_bytes(folder)).hexdigest()


def test_the_first_line_follows_what_is_known(study):
    study.unlearn(patients=f"p{study.trained}", method="auto", hold=True, reference="<b>DPO</b>")
    assert read(study).startswith("Is my data gone? Not yet.")
    api.approve(study.run, insist=True)
    origin, approximate = digest(study.run / "origin"), digest(study.run)
    text = read(study, received="2026-01-05", retrain_by="2026-02-01")
    assert text.startswith("Is my data gone? We cannot be certain.") and "The basis: approximate" in text
    assert all(
        words in text for words in ("5 January 2026", "is overdue", "Nothing has been deleted", "<b>DPO</b>")
    )
    assert "No test has searched" in text and api.status(study.run).requests[0].overdue

    study.unlearn(site=(), request=1)
    text = read(study)
    assert text.startswith("Is my data gone? Partly.") and "overdue" not in text
    assert re.findall("[0-9a-f]{64}", text)[:3] == [origin, approximate, digest(study.run)]
    api.purge(study.run)
    text = read(study)
    assert (
        text.startswith("Is my data gone? Yes.")
        and "The basis: exact" in text
        and "2 images held by Graz" in text
    )
    assert not any(word in text for word in (f"p{study.trained}", *CLINIC_CLASSES, "follow-up", MARY, ZURICH))

    api.inspect(
        overrides=[*study.settings, "data.image-size=16"], progress=False
    )  # which decodes the files again
    assert read(study).startswith("Is my data gone? Partly.")


def test_a_purge_from_before_the_retraining_has_not_deleted_the_approximate_model(study):
    study.unlearn(patients=f"p{study.trained}", method="auto")
    api.purge(study.run)
    study.unlearn(site=(), request=1)
    assert (study.run / "requests/0001/model.safetensors").exists()
    assert read(study).startswith("Is my data gone? Partly.")
    api.purge(study.run)
    study.unlearn(site=MARY, method="auto")  # whose leftovers hold nothing of that patient
    text = read(study)
    assert text.startswith("Is my data gone? Yes.") and "at another hospital" in text


def test_a_trace_that_was_found_gives_no_even_for_a_patient_whom_that_removal_covers(study):
    study.unlearn(method="finetune")
    request = RunFolder(study.run).latest()
    check = request.record.audit.checks[0].model_copy(update={"name": "noise"})
    request.add_audit(request.record.audit.model_copy(update={"verdict": "residue", "checks": [check]}))
    study.unlearn(patients="p0", reference="DPO-2")
    for number in (1, 2):
        text = read(study, number)
        assert text.startswith("Is my data gone? No.") and "They found a trace" in text
    assert (
        "faint secret marks" in text.partition("not tried")[0]
        and "membership" in text.partition("not tried")[2]
    )


def test_requests_that_were_served_together_get_a_page_each(study, tmp_path):
    (file := tmp_path / "requests.csv").write_text(
        f"site,patient,reference,received\n{GRAZ},p{study.held_out},FIRST,2026-03-01\n"
        f"{GRAZ},p{study.trained},SECOND,2026-04-02\n{ZURICH},p2,SECOND,2026-04-02\n"
    )
    study.unlearn(site=MARY, method="auto", reference="OTHER")
    study.unlearn(site=(), requests=file, method="auto")
    api.purge(study.run)
    with pytest.raises(InputError, match="--reference: 'FIRST', 'SECOND'"):
        read(study, 2)
    first, second = (read(study, 2, reference=name) for name in ("FIRST", "SECOND"))
    assert first.startswith("Is my data gone? Yes.") and "The basis: never trained on" in first
    assert not any(word in first for word in ("SECOND", "OTHER", "April", ZURICH, MARY))
    assert second.startswith("Is my data gone? We cannot") and "4 images held by Graz and Zürich" in second
    assert not any(word in second for word in ("FIRST", "OTHER", "March", MARY))


def test_anyone_with_the_public_key_can_check_it_without_the_run(study, tmp_path, monkeypatch, command):
    study.unlearn(method="retrain")
    assert command("certificate", study.run, "--request", 1, "--out", "page.html")[0] == 0
    key = shutil.move(study.run / "public-key.pem", tmp_path)
    shutil.rmtree(study.run)
    monkeypatch.setenv("IFF_FCU_KEY", str(tmp_path / "none"))
    assert command("verify", "page.html", "--key", key)[0] == 0
    assert "Give it with --key" in command("verify", "page.html")[2]

    content = (tmp_path / "page.html").read_bytes()
    signed, _, last_line = content.rstrip().rpartition(b"\n")
    load_pem_public_key((tmp_path / "public-key.pem").read_bytes()).verify(
        base64.b64decode(last_line.split()[3]), signed + b"\n"
    )
    for changed in (content.replace(b"Partly", b"Yes"), content + b"<p>Yes</p>", signed, b""):
        (tmp_path / "changed.html").write_bytes(changed)
        status, out, _ = command("verify", "changed.html", "--key", key)
        assert status == 1 and out.startswith("Not verified")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--request 2 --out a.html", "has no request 2"),
        ("--request 1 --out a.pdf", "ends in .html"),
        ("--request 1 --out a.html --received 03/05/2026", "YYYY-MM-DD"),
        ("--request 1 --out a.html --reference other", "with --reference: 'DPO'"),
    ],
)
def test_refusals(study, command, arguments, words):
    study.unlearn(method="auto", reference="DPO")
    status, _, err = command("certificate", study.run, *arguments.split())
    assert status == 2 and words in err
