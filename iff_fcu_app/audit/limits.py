"""Says what an audit cannot tell, given the evidence that it had."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from iff_fcu_app.audit.basis import Proof
from iff_fcu_app.audit.verdict import KINDS
from iff_fcu_app.core.store.audit_record import Check

# With fewer noisy images, even a model that knew every one of them could hardly show a pass.
FEW_CANARIES = 50


@dataclass(frozen=True)
class Circumstances:
    """What limits an audit's evidence on one leaving site.

    Attributes:
        proof: What the records prove about the removal.
        retrains: The number of retrains in this audit.
        answered: Whether the site took part in this audit, with its original data.
        marker: Whether the site planted a marker.
        canaries: Whether the site planted canaries.
        copies: Whether remaining sites hold copies of the site's images.
        imported: Whether Origin was trained elsewhere.
        part: Whether only a part of a site was removed.
        unscreened: Whether the sites are real machines whose images could not be compared with the removed.
    """

    proof: Proof
    retrains: int
    answered: bool
    marker: bool
    canaries: bool
    copies: bool
    imported: bool
    part: bool
    unscreened: bool

    @property
    def subject(self) -> str:
        """What has left, to begin a sentence with."""
        return "The part" if self.part else "The site"


def limits_of(checks: Sequence[Check], given: Circumstances) -> list[str]:
    """Return a statement for each thing that the `checks` on one leaving site cannot tell in `given`."""
    if given.proof.basis == "exact":
        return list(_of_exact_removal(given))
    lines = [given.proof.reason] if given.proof.reason else []
    site_checks = [check for check in checks if check.name in KINDS or check.name == "marker"]
    lines += _of_missing_site(site_checks, given)
    lines += _of_references(site_checks, given)
    lines += _of_planted_evidence(site_checks, given)
    if not any(check.state == "continued" for check in site_checks):
        lines.append(
            f"It has not tried whether further training brings a trace back.{_try('--rounds 5', given)}"
        )
    if given.copies:
        lines.append(
            "Other sites have had copies of the site's images, and may have taught the model the same."
        )
    if given.imported:
        lines.append(
            "Origin was trained elsewhere. The checks hold only if it never saw the images now held out."
        )
    lines.append(
        "It tests only what is listed here. A method can cancel these traces and leave others that the "
        "images taught, and no attempt was made to reconstruct an image."
    )
    return lines


def _try(option: str, given: Circumstances) -> str:
    """Suggest an audit with `option`, unless the site no longer answers."""
    return f" `audit {option}` can tell more." if given.answered else ""


def _of_exact_removal(given: Circumstances) -> Iterator[str]:
    yield (
        "The record covers the removed images and their exact copies. It knows nothing of other images of "
        "the same patients, or of what pretrained weights have seen."
    )
    if given.unscreened:
        yield "The sites could not compare their images, so copies at another site would go unnoticed."


def _of_missing_site(site_checks: Sequence[Check], given: Circumstances) -> Iterator[str]:
    if not site_checks:
        why = (
            "has too few images for anonymous figures"
            if given.answered
            else "no longer answers with its original data"
        )
        yield f"{given.subject} {why}, so this audit has nothing on what the model knows of its images."
    elif not given.answered:
        yield (
            f"{given.subject} no longer answers with its original data. The checks on its images are those "
            "of an earlier audit, and cannot be repeated."
        )
    if any(check.outdated for check in site_checks):
        yield "They are about an earlier model, so they cannot vouch for this one."


def _of_references(site_checks: Sequence[Check], given: Circumstances) -> Iterator[str]:
    # A check that is kept from an earlier audit may rest on fewer retrains than this audit has.
    membership = [check for check in site_checks if check.name == "membership"]
    fewest_retrains = min([given.retrains, *(len(check.retrains) for check in membership)])
    if fewest_retrains >= 2:
        return
    count = "one" if fewest_retrains else "no"
    line = f"With {count} retrained model to compare with, it cannot tell what leaving the images out costs."
    if any(not check.randomised for check in membership):
        line += " Membership cannot decide either, since chance did not choose the training images."
    yield line + _try("--retrains 3", given)


def _of_planted_evidence(site_checks: Sequence[Check], given: Circumstances) -> Iterator[str]:
    canaries = [check.images for check in site_checks if check.name in ("noise", "twins")]
    if not given.canaries:
        yield "The run has no canaries, which are the best test of memorised images."
    elif given.answered and max(canaries, default=0) < FEW_CANARIES:
        yield (
            f"{given.subject} has under {FEW_CANARIES} images with canaries that can be tested, which is too "
            "few to show that they are forgotten."
        )
    if given.part:
        yield "No marker can speak for a part of a site. The other checks can miss a thing that it taught."
    elif not given.marker:
        yield "The site planted no marker. The other checks can miss a specific thing that it taught."
    elif site_checks and not any(check.name == "marker-margin" for check in site_checks):
        yield "The marker's margin could not be measured, so the marker cannot vouch for the removal."
