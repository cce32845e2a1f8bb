"""An audit in plain words: for the record, the terminal and the report."""

from collections.abc import Iterator, Mapping, Sequence

from iff_fcu_app.core.score_names import SCORE_NAMES
from iff_fcu_app.core.store.audit_record import Check, State, Verdict

# By the checks' names. A check of a score is named as the score's key, with "-" for "_".
TITLES = {key.replace("_", "-"): name.title for key, name in SCORE_NAMES.items()} | {
    "calibrated-membership": "Calibrated membership",
    "membership": "Membership",
    "divergence": "Divergence",
    "similarity": "Feature similarity",
}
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
OF_UTILITY = ("macro-f1", "error-retain", "error-test")


def title(check: Check) -> str:
    return TITLES[check.name] + (f", {check.site}" if check.site else "")


def verdict_word(check: Check) -> str:
    return "no damage" if check.name in OF_UTILITY and check.verdict == "forgotten" else check.verdict


def reasons(checks: Sequence[Check], verdict: Verdict) -> list[str]:
    """The deciding checks, with those that gave the verdict first. Durability is told where it failed."""
    primary = [check for check in checks if check.primary]
    failed = [check for check in primary if check.finding in ("outside-band", "outside-margin", "new-signal")]
    already = {(title(check), check.finding) for check in failed if check.state == "served"}
    told = [
        c for c in primary if c.state == "served" or (c in failed and (title(c), c.finding) not in already)
    ]
    lines = [_reason(check) for check in sorted(told, key=lambda check: check.verdict != verdict)]
    if verdict == "forgotten":
        later = dict.fromkeys(check.state for check in primary if check.state != "served")
        lines += [f"{STATES[state]}, no trace came back." for state in later]
    return lines


def _reason(check: Check) -> str:
    assert check.band and check.reference is not None
    if check.name == "macro-f1":
        return _of_utility(check, check.reference)
    low, high = check.band
    if check.name == "marker":
        innocent = "in models retrained without the site" if check.retrains else "for patterns never taught"
        text = (
            f"The site's private marker fires on {check.candidate:.1f}% of unseen images, against "
            f"{check.before:.1f}% before the removal and {check.reference:.1f}% {innocent}."
        )
        chance = f"up to {high:.1f}%"
    else:
        text = (
            f"An attack that tries to pick out the site's training images scores {check.candidate:.1f}, "
            f"against {check.before:.1f} before the removal; 50 is guessing."
        )
        chance = f"{low:.1f} to {high:.1f}"
    ending = {
        "outside-band": f"Chance explains only {chance}.",
        "no-signal": f"Chance alone gives {chance}, so this check could not see the site to begin with.",
        "outside-margin": f"That could be chance ({chance}), but is too far off to pass.",
        "new-signal": f"Chance explains only {chance}, but this appeared only with the removal.",
        "too-few": f"That is near, but {check.held_out or check.images} images are too few to be sure.",
        "within-margin": "That passes.",
    }[check.finding]
    about = [check.site, STATES[check.state] if check.state != "served" else None]
    return "".join(f"{each}: " for each in about if each) + f"{text} {ending}"


def _of_utility(check: Check, reference: float) -> str:
    beside = "for retraining without the site" if check.retrains else "before the removal"
    doubt = (
        "but the retrains differ too much to rule out chance"
        if len(check.retrains) > 1
        else "but without two retrains it cannot be laid to the method rather than to the missing images"
    )
    ending = {
        "outside-band": "That loss is too large.",
        "outside-margin": f"That is over {check.margin:g} points less, {doubt}.",
        "within-margin": f"That is no more than {check.margin:g} points less, so it passes.",
    }[check.finding]
    return (
        f"At the remaining sites, the model's score (macro-F1) is {check.candidate:.1f}, against "
        f"{reference:.1f} {beside}. {ending}"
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
    at_site = [check for check in checks if check.name in ("marker", "membership")]
    names, subject = {check.name for check in at_site}, "The part" if part else "The site"

    def remedy(option: str) -> str:
        return f" `audit {option}` can tell more." if answered else ""

    if not at_site:
        why = (
            "has too few images for anonymous figures"
            if answered
            else "no longer answers with its original data"
        )
        yield f"{subject} {why}, so this audit has nothing on what the model knows of its images."
    elif not answered:
        yield (
            f"{subject} no longer answers with its original data. The checks on its images are those of an "
            "earlier audit, and cannot be repeated."
        )
    if any(check.outdated for check in at_site):
        yield "They are about the model before its further training, so they cannot vouch for this one."
    if (fewest := min([retrains, *(len(check.retrains) for check in at_site)])) < 2:
        yield (
            f"With {'one' if fewest else 'no'} retrained model to compare with, it cannot tell how far "
            "models that never saw the site differ by chance. The membership check then assumes that the "
            f"site's training and held-out images are alike.{remedy('--retrains 3')}"
        )
    if part:
        yield "No marker can speak for a part of a site. The other checks can miss a thing that it taught."
    elif not planted:
        yield "The site planted no marker. The other checks can miss a specific thing that it taught."
    elif at_site and "marker" not in names:
        yield "Too few of the site's held-out images could serve to test for its marker."
    if not any(check.state == "continued" for check in at_site):
        yield f"It has not tried whether further training brings a trace back.{remedy('--rounds 5')}"
    if copies:
        yield "Copies of the site's images remain at other sites, and the retrains learn from them too."
    if imported:
        yield "Origin was trained elsewhere. The checks hold only if it never saw the images now held out."


def merged(limits: Mapping[str, Sequence[str]]) -> list[str]:
    """What holds for every leaving site is said once."""
    lines = (
        line if all(line in other for other in limits.values()) else f"{site}: {line}"
        for site, own in limits.items()
        for line in own
    )
    return list(dict.fromkeys(lines))
