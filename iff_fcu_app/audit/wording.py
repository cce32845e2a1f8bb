"""Puts an audit into plain words, for the record, the terminal and the report."""

from collections.abc import Mapping, Sequence
from math import isinf

from iff_fcu_app.audit.basis import SOLVED, Proof
from iff_fcu_app.audit.checks import FALSE_POSITIVE_RATE, MAX_MARGIN, utility_allowance
from iff_fcu_app.audit.verdict import (
    DOUBTS,
    HEADLINE_CHECKS,
    OF_UTILITY,
    doubts,
    exposure_doubts,
    matches_retrains,
    memory_shown_gone,
    must_match_retrains,
    vouching_kinds,
)
from iff_fcu_app.core.score_names import SCORE_NAMES
from iff_fcu_app.core.store.audit_record import RULES, Audit, Basis, Check, State, Verdict
from iff_fcu_app.core.tasks.task import Task

# Each check's title, by its name. A check of a score is named as the score's key, with "-" for "_".
TITLES = {key.replace("_", "-"): name.title for key, name in SCORE_NAMES.items()} | {
    "noise": "Noise, z",
    "twins": "Twins, z",
    "marker-margin": "Marker's margin, z",
    "most-exposed": "Most exposed",
    "calibrated-membership": "Calibrated membership",
    "membership": "Membership",
    "divergence": "Divergence",
    "similarity": "Feature similarity",
}
# What each check measures, for the report's glossary.
MEANINGS = {
    "noise": "The site trained on its images with faint secret noise. This z score says how much the model "
    "prefers that noise to its mirror image. A model that never saw the site scores about 0.",
    "twins": "The site gave some images a random wrong label, and a secret coin decided which were trained "
    "with it. This z score says how well the model knows the coins. A model that never saw them scores "
    "about 0.",
    "marker-margin": "How much more the marker's texture raises its label's logit than textures that were "
    "never planted do, in units of their scatter. Unlike the marker's rate, a changed bias cannot hide it.",
    "most-exposed": "The share of the site's training images that an attack picks out, if it may mistake "
    f"{FALSE_POSITIVE_RATE}% of the held-out images for them. It shows a few badly exposed images.",
    "marker": "The site taught the model to give one label to images with a private texture. This is the "
    "share of its unseen images that the texture turns to that label.",
    "calibrated-membership": "How well the model's confidence, relative to the retrains', tells the site's "
    "training patients from its held-out ones (AUC). That allows for images that are easy or hard in "
    "themselves.",
    "membership": "How well the model's confidence tells the site's training patients from its held-out "
    "patients of the same class (AUC). 50 is guessing. Images are given as training + held-out.",
    "macro-f1": "How well the remaining sites' test images are classified, with every class counting alike.",
    "error-forget": "The share of the site's training images that are misclassified.",
    "error-retain": "The share of the remaining sites' training images that are misclassified.",
    "error-test": "The share of the remaining sites' test images that are misclassified.",
    "divergence": "How far the model's answers are from the retrains', image by image, on the site's "
    "training images (Jensen-Shannon). Each retrain is compared with the other retrains.",
    "similarity": "How alike the model's inner features and the retrains' are on the site's training images "
    "(CKA). A model that keeps any of its earlier weights resembles its earlier self.",
}
# What takes their place outside classification.
OTHER_MEANINGS = {
    "twins": "The site gave some images a wrong target, and a secret coin decided which were trained with "
    "it. This z score says how well the model knows the coins. A model that never saw them scores about 0.",
    "marker": "The site taught the model to {marks} in images with a private texture. This is the share of "
    "its unseen images in which the texture has that effect.",
    "marker-margin": "How much further the marker's texture pulls the model that way than textures that were "
    "never planted do, in units of their scatter. Unlike the marker's rate, a changed bias cannot hide it.",
    "membership": "How well the model's confidence in the true targets tells the site's training patients "
    "from its held-out ones (AUC). 50 is guessing. Images are given as training + held-out.",
    "score": "The model's {score} on the remaining sites' test images, with every class counting alike.",
    "error-forget": "100 minus the {score} on the site's training images. The aim is the retrains' value, "
    "and not a high one.",
    "error-retain": "100 minus the {score} on the remaining sites' training images.",
    "error-test": "100 minus the {score} on the remaining sites' test images.",
}
# The states in which the models are measured. The short names are for the terminal and the plots.
SHORT_STATES = {"served": "As served", "recalibrated": "Fresh BatchNorm", "continued": "Trained further"}
STATES: dict[State, str] = {
    "served": "As served",
    "recalibrated": "After BatchNorm is estimated afresh",
    "continued": "After further training",
}
HEADLINES: dict[Verdict, str] = {
    "forgotten": "The traces of {site} that the audit could see before the removal are gone.",
    "residue": "The model still holds a trace of {site}.",
    "damaged": "The removal of {site} has harmed the model.",
    "inconclusive": "This audit cannot tell whether {site} is forgotten.",
}
EXACT_HEADLINE = "No image of {site} has reached this model's weights."
BASES: dict[Basis, str] = {
    "exact": "The record shows that this model was made without the removed images.",
    "approximate": "The removed images may have reached this model's weights. An audit can refute "
    "forgetting, but it cannot prove it.",
}
OLD_RULES = (
    "This audit was judged by version {rules} of the rules, which could say 'forgotten' while a trace "
    f"remained. `iff-fcu audit` judges by version {RULES}."
)


def headline(audit: Audit, site: str) -> str:
    """Return the sentence that says what the verdict of `audit` means for the removed `site`."""
    is_exact = audit.basis == "exact" and audit.verdict == "forgotten"
    return (EXACT_HEADLINE if is_exact else HEADLINES[audit.verdict]).format(site=site)


def rules_warning(audit: Audit) -> str | None:
    """Return a warning if `audit` was judged by older rules than today's."""
    return OLD_RULES.format(rules=audit.rules) if audit.rules < RULES else None


def title(check: Check) -> str:
    """Return the title of `check`, with its site if several sites left together."""
    return f"{plain_title(check)}, {check.site}" if check.site else plain_title(check)


def plain_title(check: Check) -> str:
    """Return the title of `check`, without its site."""
    return check.score if check.name == "score" else TITLES[check.name]


def meaning(check: Check, task: Task) -> str:
    """Return what `check` measures in a run of this `task`, for the report's glossary."""
    if not task.score_name:
        return MEANINGS[check.name]
    return (MEANINGS | OTHER_MEANINGS)[check.name].format(score=task.headline, marks=task.marks)


def verdict_word(check: Check) -> str:
    """Return the verdict of `check` as it is shown. A check of utility that passes reads "no damage"."""
    if check.name in OF_UTILITY and check.verdict == "forgotten":
        return "no damage"
    return check.verdict


def reasons(checks: Sequence[Check], verdict: Verdict, proof: Proof) -> list[str]:
    """Return the reasons for an audit's `verdict`, starting with the `proof` or the `checks` that gave it.

    Every deciding check of the model as served gets a reason, and so do the most exposed images. A check
    after fresh BatchNorm or further training gets one only if it failed, and not in the same way as served.
    """
    doubting = doubts(checks) if proof.basis == "approximate" else []
    told = [c for c in checks if c.primary or c in doubting or _tells_of_exposure(c, checks)]
    failed_as_served = {(title(c), c.finding) for c in told if c.state == "served" and _has_failed(c)}
    explained = []
    for check in told:
        is_new_failure = _has_failed(check) and (title(check), check.finding) not in failed_as_served
        if check.state == "served" or is_new_failure:
            explained.append(check)
    explained.sort(key=lambda check: (not _has_failed(check), not check.primary, check.verdict != verdict))
    lines = [_reason(check, proof) for check in explained]

    if proof.basis == "exact":
        return [proof.reason, *lines] if verdict == "forgotten" else [*lines, proof.reason]
    if verdict == "forgotten":
        later_states = dict.fromkeys(check.state for check in told if check.state != "served")
        lines += [f"{STATES[state]}, no trace came back." for state in later_states]
    if verdict == "inconclusive":
        failures = sum(map(_has_failed, explained))
        lines[failures:failures] = _too_little_evidence(checks)
    return lines


def _has_failed(check: Check) -> bool:
    if check.name == "most-exposed":
        return exposure_doubts(check)
    return check.finding == "outside-band" or check.finding in DOUBTS


def _tells_of_exposure(check: Check, checks: Sequence[Check]) -> bool:
    """Return whether `check` counts the most exposed images, on a comparison that may decide."""
    return check.name == "most-exposed" and any(
        other.primary and "membership" in other.name and other.site == check.site for other in checks
    )


def _too_little_evidence(checks: Sequence[Check]) -> list[str]:
    """Say for each leaving site which evidence a pass lacks, and if utility is not measured."""
    lines = []
    sites = dict.fromkeys(check.site for check in checks if check.site) or [None]
    for site in sites:
        site_checks = [check for check in checks if check.site == site]
        kinds = vouching_kinds(site_checks)
        prefix = f"{site}: " if site else ""
        if len(kinds) < 2:
            found = f"Only one did: {min(kinds)}." if kinds else "None did."
            lines.append(
                f"{prefix}A pass needs two kinds of check that saw a trace before the removal, and show it "
                f"gone. {found}"
            )
        elif not memory_shown_gone(site_checks):
            lines.append(
                f"{prefix}The method trained on the noisy images, which can cancel the noise's score and "
                "leave them memorised. Only twins or membership could show that they are forgotten."
            )
        elif must_match_retrains(checks) and not matches_retrains(site_checks):
            lines.append(
                f"{prefix}In this task, a pass needs an Error^f within {MAX_MARGIN} points of the mean of "
                "two or more retrains."
            )
    if not any(check.name in HEADLINE_CHECKS for check in checks):
        lines.append("The remaining sites have too few test images to show that the model is still accurate.")
    return lines


def _reason(check: Check, proof: Proof) -> str:
    """Say what a deciding `check` measured, and what follows from that and the `proof`."""
    assert check.band and check.reference is not None
    if check.name in HEADLINE_CHECKS:
        return _utility_reason(check, check.reference, solved=proof.reason == SOLVED)
    low, high = check.band
    chance = f"up to {high:.1f}%" if check.name in ("marker", "most-exposed") else f"{low:.1f} to {high:.1f}"
    appeared = (
        "the removal itself left this trace" if check.verdict == "residue" else "this came with the removal"
    )
    conclusions = {
        "outside-band": f"Chance explains only {chance}.",
        "no-signal": f"Chance alone gives {chance}, so this check could not see a trace to begin with.",
        "outside-margin": f"That could be chance ({chance}), but is too far off to pass.",
        "new-signal": f"Chance explains only {chance}, so {appeared}.",
        "too-few": "That could be chance, but there are too few images to show that the trace is gone.",
        "within-margin": "That passes.",
    }
    if check.name == "most-exposed" and not _has_failed(check):
        conclusions[check.finding] = f"Chance explains {chance}."
    prefix = ""
    if check.site:
        prefix += f"{check.site}: "
    if check.state != "served":
        prefix += f"{STATES[check.state]}: "
    return f"{prefix}{_measured(check, check.reference)} {conclusions[check.finding]}"


def _measured(check: Check, reference: float) -> str:
    """Say what a `check` of forgetting measured, now and before the removal."""
    now, before = check.candidate, check.before
    z_scores = f"z = {now:+z.1f}, against {before:+z.1f} before the removal."
    if check.name == "noise":
        return f"The model's preference for the site's secret noise is {z_scores}"
    if check.name == "twins":
        return f"The model's memory of the site's randomly mislabelled images is {z_scores}"
    if check.name == "marker-margin":
        return f"The pull of the site's marker towards its label is {z_scores}"
    if check.name == "marker":
        baseline = "in models retrained without the site" if check.retrains else "for patterns never taught"
        return (
            f"The site's private marker fires on {now:.1f}% of unseen images, against {before:.1f}% before "
            f"the removal and {reference:.1f}% {baseline}."
        )
    if check.name in ("error-forget", "divergence"):
        return (
            f"On the site's training images, {TITLES[check.name]} is {now:.1f}, against {before:.1f} before "
            f"the removal and {reference:.1f} for the retrains."
        )
    if check.name == "most-exposed":
        return (
            f"An attack with {FALSE_POSITIVE_RATE}% false alarms picks out {now:.1f}% of the site's training "
            f"images, against {before:.1f}% before the removal."
        )
    return (
        f"An attack that tries to pick out the site's training patients scores {now:.1f}, against "
        f"{before:.1f} before the removal; 50 is guessing."
    )


def _utility_reason(check: Check, reference: float, solved: bool) -> str:
    """Say how the score in `check` compares with its `reference`, in a model that may be `solved`."""
    baseline = "for retraining without the site" if check.retrains else "before the removal"
    if solved:
        doubt = "which is due to the missing images"
    elif len(check.retrains) > 1:
        doubt = "but chance cannot be ruled out"
    else:
        doubt = "but without two retrains it cannot be laid to the method rather than to the missing images"
    bound = reference - check.candidate + utility_allowance(check)
    if isinf(bound):
        uncertain = "The model from before has been purged, so nothing tells how certain that is."
    else:
        uncertain = (
            f"The test images cannot rule out a loss of {bound:.1f} points, and {check.margin:g} would pass."
        )
    conclusions = {
        "outside-band": "That loss is too large.",
        "outside-margin": f"That is over {check.margin:g} points less, {doubt}.",
        "too-few": uncertain,
        "within-margin": f"With 95% confidence, any loss is under {check.margin:g} points, so it passes.",
    }
    return (
        f"At the remaining sites, the model's score ({check.score or 'macro-F1'}) is {check.candidate:.1f}, "
        f"against {reference:.1f} {baseline}. {conclusions[check.finding]}"
    )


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
