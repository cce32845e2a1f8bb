"""Puts an audit into plain words, for the record, the terminal and the report."""

from collections.abc import Iterator, Mapping, Sequence

from iff_fcu_app.core.score_names import SCORE_NAMES
from iff_fcu_app.core.store.audit_record import Check, State, Verdict

# Each check's title, by its name. A check of a score is named as the score's key, with "-" for "_".
TITLES = {key.replace("_", "-"): name.title for key, name in SCORE_NAMES.items()} | {
    "calibrated-membership": "Calibrated membership",
    "membership": "Membership",
    "divergence": "Divergence",
    "similarity": "Feature similarity",
}
# What each check measures, for the report's glossary.
MEANINGS = {
    "marker": "The site taught the model to give one label to images with a private texture. This is the "
    "share of its unseen images that the texture turns to that label.",
    "calibrated-membership": "As Membership, but each image's confidence is taken relative to the retrains', "
    "which allows for images that are easy or hard in themselves.",
    "membership": "How well the model's confidence tells the site's training images from its held-out "
    "images of the same class (AUC). 50 is guessing. Images are given as training + held-out.",
    "macro-f1": "How well the remaining sites' test images are classified, with every class counting alike.",
    "error-forget": "The share of the site's training images that are misclassified.",
    "error-retain": "The same on the remaining sites' training images.",
    "error-test": "The same on the remaining sites' test images.",
    "divergence": "How far the model's answers are from the retrains', image by image, on the site's "
    "training images (Jensen-Shannon). Each retrain is compared with the other retrains.",
    "similarity": "How alike the model's inner features and the retrains' are on those images (CKA). A model "
    "that keeps any of its earlier weights resembles its earlier self.",
}
# The states in which the models are measured. The short names are for the terminal and the plots.
SHORT_STATES = {"served": "As served", "recalibrated": "Fresh BatchNorm", "continued": "Trained further"}
STATES: dict[State, str] = {
    "served": "As served",
    "recalibrated": "After BatchNorm is estimated afresh",
    "continued": "After further training",
}
HEADLINES: dict[Verdict, str] = {
    "forgotten": "The trace of {site} that could be measured is gone, and the method did no harm.",
    "residue": "The model still holds a trace of {site}.",
    "damaged": "The removal of {site} has harmed the model.",
    "inconclusive": "This audit cannot tell whether {site} is forgotten.",
}
NO_PROOF = "An audit can refute forgetting, but it cannot prove it."
OF_UTILITY = ("macro-f1", "error-retain", "error-test")  # all other checks are of forgetting


def title(check: Check) -> str:
    """Return the title of `check`, with its site if several sites left together."""
    if check.site:
        return f"{TITLES[check.name]}, {check.site}"
    return TITLES[check.name]


def verdict_word(check: Check) -> str:
    """Return the verdict of `check` as it is shown. A check of utility that passes reads "no damage"."""
    if check.name in OF_UTILITY and check.verdict == "forgotten":
        return "no damage"
    return check.verdict


def reasons(checks: Sequence[Check], verdict: Verdict) -> list[str]:
    """Return the reasons for an audit's `verdict`, starting with the `checks` that gave it.

    Every deciding check of the model as served gets a reason. A check after fresh BatchNorm or further
    training gets one only if it failed, and the model as served did not fail it in the same way.
    """
    deciding = [check for check in checks if check.primary]
    failed = [
        check for check in deciding if check.finding in ("outside-band", "outside-margin", "new-signal")
    ]
    failed_as_served = {(title(check), check.finding) for check in failed if check.state == "served"}
    explained = []
    for check in deciding:
        is_new_failure = check in failed and (title(check), check.finding) not in failed_as_served
        if check.state == "served" or is_new_failure:
            explained.append(check)

    explained.sort(key=lambda check: check.verdict != verdict)
    lines = [_reason(check) for check in explained]
    if verdict == "forgotten":
        later_states = dict.fromkeys(check.state for check in deciding if check.state != "served")
        lines += [f"{STATES[state]}, no trace came back." for state in later_states]
    return lines


def _reason(check: Check) -> str:
    """Say what a deciding `check` measured, and what follows from that."""
    assert check.band and check.reference is not None
    if check.name == "macro-f1":
        return _utility_reason(check, check.reference)
    low, high = check.band
    if check.name == "marker":
        baseline = "in models retrained without the site" if check.retrains else "for patterns never taught"
        measured = (
            f"The site's private marker fires on {check.candidate:.1f}% of unseen images, against "
            f"{check.before:.1f}% before the removal and {check.reference:.1f}% {baseline}."
        )
        chance = f"up to {high:.1f}%"
    else:
        measured = (
            f"An attack that tries to pick out the site's training images scores {check.candidate:.1f}, "
            f"against {check.before:.1f} before the removal; 50 is guessing."
        )
        chance = f"{low:.1f} to {high:.1f}"
    conclusions = {
        "outside-band": f"Chance explains only {chance}.",
        "no-signal": f"Chance alone gives {chance}, so this check could not see the site to begin with.",
        "outside-margin": f"That could be chance ({chance}), but is too far off to pass.",
        "new-signal": f"Chance explains only {chance}, but this appeared only with the removal.",
        "too-few": f"That is near, but {check.held_out or check.images} images are too few to be sure.",
        "within-margin": "That passes.",
    }
    prefix = ""
    if check.site:
        prefix += f"{check.site}: "
    if check.state != "served":
        prefix += f"{STATES[check.state]}: "
    return f"{prefix}{measured} {conclusions[check.finding]}"


def _utility_reason(check: Check, reference: float) -> str:
    """Say how the macro-F1 in `check` compares with its `reference`, and what follows from that."""
    baseline = "for retraining without the site" if check.retrains else "before the removal"
    if len(check.retrains) > 1:
        doubt = "but the retrains differ too much to rule out chance"
    else:
        doubt = "but without two retrains it cannot be laid to the method rather than to the missing images"
    conclusions = {
        "outside-band": "That loss is too large.",
        "outside-margin": f"That is over {check.margin:g} points less, {doubt}.",
        "within-margin": f"That is no more than {check.margin:g} points less, so it passes.",
    }
    return (
        f"At the remaining sites, the model's score (macro-F1) is {check.candidate:.1f}, against "
        f"{reference:.1f} {baseline}. {conclusions[check.finding]}"
    )


def limits(
    checks: Sequence[Check],
    *,
    retrains: int,
    answered: bool,
    planted: bool,
    copies: bool,
    imported: bool,
    part: bool,
) -> Iterator[str]:
    """Yield a statement for each thing that an audit cannot tell about one leaving site.

    Args:
        checks: The checks on that site.
        retrains: The number of retrains in this audit.
        answered: Whether the site took part in this audit, with its original data.
        planted: Whether the site planted a marker.
        copies: Whether remaining sites hold copies of the site's images.
        imported: Whether Origin was trained elsewhere.
        part: Whether only a part of a site was removed.
    """
    site_checks = [check for check in checks if check.name in ("marker", "membership")]
    subject = "The part" if part else "The site"

    def remedy(option: str) -> str:
        """Suggest an audit with `option`, unless the site no longer answers."""
        return f" `audit {option}` can tell more." if answered else ""

    if not site_checks:
        if answered:
            why = "has too few images for anonymous figures"
        else:
            why = "no longer answers with its original data"
        yield f"{subject} {why}, so this audit has nothing on what the model knows of its images."
    elif not answered:
        yield (
            f"{subject} no longer answers with its original data. The checks on its images are those of an "
            "earlier audit, and cannot be repeated."
        )
    if any(check.outdated for check in site_checks):
        yield "They are about the model before its further training, so they cannot vouch for this one."

    # A check that is kept from an earlier audit may rest on fewer retrains than this audit has.
    fewest_retrains = min([retrains, *(len(check.retrains) for check in site_checks)])
    if fewest_retrains < 2:
        count = "one" if fewest_retrains else "no"
        yield (
            f"With {count} retrained model to compare with, it cannot tell how far "
            "models that never saw the site differ by chance. The membership check then assumes that the "
            f"site's training and held-out images are alike.{remedy('--retrains 3')}"
        )

    if part:
        yield "No marker can speak for a part of a site. The other checks can miss a thing that it taught."
    elif not planted:
        yield "The site planted no marker. The other checks can miss a specific thing that it taught."
    elif site_checks and not any(check.name == "marker" for check in site_checks):
        yield "Too few of the site's held-out images could serve to test for its marker."

    if not any(check.state == "continued" for check in site_checks):
        yield f"It has not tried whether further training brings a trace back.{remedy('--rounds 5')}"
    if copies:
        yield "Copies of the site's images remain at other sites, and the retrains learn from them too."
    if imported:
        yield "Origin was trained elsewhere. The checks hold only if it never saw the images now held out."


def merged(limits: Mapping[str, Sequence[str]]) -> list[str]:
    """Join the leaving sites' `limits` into one list.

    A limit that holds for every site appears once. Any other limit starts with its site's name.
    """
    lines = []
    for site, site_limits in limits.items():
        for limit in site_limits:
            holds_for_all = all(limit in other_limits for other_limits in limits.values())
            lines.append(limit if holds_for_all else f"{site}: {limit}")
    return list(dict.fromkeys(lines))
