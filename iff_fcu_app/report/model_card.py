"""Writes the model card that goes with an exported model, in Markdown. It names no patient."""

from iff_fcu_app import __version__
from iff_fcu_app.audit.losses import describe
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.store.export_record import ExportRecord
from iff_fcu_app.report.evaluation import Evaluation
from iff_fcu_app.report.evaluation_page import cell
from iff_fcu_app.report.export import escape_markdown, markdown_row
from iff_fcu_app.report.summary import RequestStatus, Summary

PURPOSES = {
    "classification": "classifies",
    "multilabel": "reports findings in",
    "segmentation": "segments",
    "detection": "finds objects in",
}
# What the outputs are. The list of classes follows each.
OUTPUTS = {
    "classification": "The outputs `probabilities` and `logits` have a column for each class, in this order:",
    "multilabel": "The outputs `probabilities` and `logits` have a column for each finding. The "
    "probabilities do not sum to 1. The order is:",
    "segmentation": "The outputs `probabilities` and `logits` have the shape of the input, with channel 0 "
    "for the background and then one for each class:",
    "detection": "For each place in the image, the output `boxes` has the left, top, right and bottom edges "
    "of a box, as shares of the image's width and height. `confidences` has a column for each class. "
    "`iff-fcu predict` keeps those over 0.1, and suppresses a box that overlaps a surer one of its class by "
    "an IoU of over 0.5. `outputs` has the raw values. The classes' order is:",
}
OF_OWN_TASK = "The task's own code says what the outputs mean. Its classes are:"


def model_card(
    record: ExportRecord, spec: ModelSpec, summary: Summary, evaluation: Evaluation | None, settings: Settings
) -> str:
    """Return the card's text.

    Args:
        record: The export.
        spec: The model's architecture and preprocessing.
        summary: The state of the run.
        evaluation: The scores of this very model at the sites, if it has been evaluated.
        settings: The run's settings.
    """
    sites = [site for site in summary.sites if site.train and not site.removed]
    facts = {
        "Version": f"{record.version}, which is export {record.number} of the run {summary.run.name}",
        "Exported": f"{record.time:%Y-%m-%d %H:%M} UTC, by iff-fcu {__version__}",
        f"SHA-256 of {record.path.name}": record.sha256,
        "SHA-256 of the run's model.safetensors": record.model,
        "Architecture": spec.backbone.architecture + (", frozen, with a solved head" if spec.frozen else ""),
        "Training": f"Federated, on {sum(site.train for site in sites):,} images at {len(sites):,} remaining "
        "sites",
    }
    if settings.model.checkpoint:
        facts["Training"] = (
            f"Begun elsewhere, on data that is not on record. Since then: {facts['Training'].lower()}"
        )
    lines = [
        f"# Model card of {escape_markdown(record.path.name)}",
        f"This model {PURPOSES.get(spec.task, f'serves the task {escape_markdown(spec.task)} on')} "
        f"{'3D' if spec.volume_size else '2D'} medical images. This card describes it, and is no approval "
        "for clinical use.",
        _table(["Fact", "Value"], [list(fact) for fact in facts.items()]),
        "## Input and output",
        _input(spec),
        OUTPUTS.get(spec.task, OF_OWN_TASK),
        "\n".join(
            f"{number}. {escape_markdown(name)}"
            for number, name in enumerate(spec.classes, spec.task == "segmentation")
        ),
        f"In onnxruntime, the first output was within {record.difference:.0e} of that of `iff-fcu predict`.",
        "## Scores",
        *_scores(evaluation, settings.audit.min_count),
        *(f"After the latest removal: {escape_markdown(describe(loss))}" for loss in summary.losses),
        "## Removals",
        *_removals([request for request in summary.requests if request.state != "replaced"]),
        "A later request does not reach this file. The operator must then recall it, and send a new one.",
    ]
    return "\n\n".join(lines) + "\n"


def _input(spec: ModelSpec) -> str:
    """Return the paragraph that says how to prepare an image for the model of `spec`."""
    rules, sides = spec.dicom, " by ".join(map(str, spec.sides))
    if rules.scaling == "window":
        dicom = f"CT gets the window with level {rules.window_level:g} and width {rules.window_width:g}"
    else:
        dicom = "DICOM is stretched from its lowest to its highest value"
    start = (
        f"The input `images` is float32, has the shape (batch, {', '.join(map(str, spec.shape))}), and holds"
    )
    if not spec.volume_size:
        return (
            f"{start} RGB values from 0 to 1. The normalisation is built in. Decode each image to 8 bits, "
            f"resize it to {sides} pixels with Pillow's bilinear filter, and divide it by 255. In decoding, "
            f"{dicom}, and the range of other 16-bit files is {rules.value_range}."
        )
    resized = f"stretch it to {sides} voxels"
    if spec.spacing:
        resized = f"resample it to {list(spec.spacing)} mm, centre it among {sides} black voxels"
    scaled = {"full": "the percentiles 0.5 and 99.5 of the voxels that are not 0", "min-max": "its extremes"}
    series = f"A DICOM series of {dicom}. In any other" if rules.scaling == "window" else "In each"
    return (
        f"{start} values from 0 to 1. The normalisation is built in. Turn each volume to RAS, scale it to 8 "
        f"bits, {resized}, and divide it by 255. {series} volume, black and white are "
        f"{scaled.get(str(rules.value_range), rules.value_range)}."
    )


def _scores(evaluation: Evaluation | None, min_count: int) -> list[str]:
    if evaluation is None:
        return [
            "This model has not been evaluated. `iff-fcu evaluate` does that, and a new export then has the "
            "scores."
        ]
    # No class's count is given, since two cards together would give a removed patient's class away.
    rows = [
        [name, *(cell(figures, score) for score in evaluation.of_a_class)]
        for name, figures in [("Mean of the classes", evaluation), *evaluation.classes.items()]
        if figures.images >= min_count
    ]
    return [
        "These are on the sites' test images, in percent, with 95% intervals that resample patients. A class "
        f"with under {min_count} images is not shown. The model may do worse at other hospitals.",
        _table(["Class", *evaluation.of_a_class.values()], rows),
        *map(escape_markdown, evaluation.warnings),
    ]


def _removals(requests: list[RequestStatus]) -> list[str]:
    if not requests:
        return ["Nothing has been removed from this model."]
    rows = []
    for request in requests:
        outcome = ["not served: the model still holds this data", "-"]
        if request.state == "served":
            outcome = [
                request.basis,
                request.verdict if request.verdict and request.current else "not of this model",
            ]
        rows.append(
            [str(request.number), f"{request.received:%Y-%m-%d}", request.site, request.method, *outcome]
        )
    return [
        _table(["Request", "Received", "Removed", "Method", "Basis", "Audit"], rows),
        "After an exact removal, the records show that the model has learnt nothing from the images. After "
        "an approximate one, traces of them may remain, whatever the audit says.",
    ]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join([markdown_row(header), "|---" * len(header) + "|", *map(markdown_row, rows)])
