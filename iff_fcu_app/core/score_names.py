"""What each score is called, wherever a person reads it: in a table, on a plot or in an audit's check."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ScoreName:
    """The names of one score.

    Attributes:
        title: The full name, for plots and the audit.
        heading: The name above a table's column. A terminal may break it at a space.
        in_percent: Whether the score runs from 0 to 100.
    """

    title: str
    heading: str
    in_percent: bool = True

    @property
    def axis_label(self) -> str:
        """The title with its unit."""
        return f"{self.title}, %" if self.in_percent else self.title


# By their keys in the JSON output, and in the order of a table's columns.
SCORE_NAMES = {
    "score": ScoreName("Score", "Score"),
    "accuracy": ScoreName("Accuracy", "Acc."),
    "macro_f1": ScoreName("Macro-F1", "Macro F1"),
    "balanced_accuracy": ScoreName("Balanced accuracy", "Bal. acc."),
    "error_test": ScoreName("Error^t", "Error^t"),
    "error_retain": ScoreName("Error^r", "Error^r"),
    "error_forget": ScoreName("Error^f", "Error^f"),
    "deviation": ScoreName("Error^f minus Retrain's", "Dev.", in_percent=False),
    "accuracy_forgotten": ScoreName("Accuracy on the forgotten classes", "Forgotten acc."),
    "accuracy_retained": ScoreName("Accuracy on the retained classes", "Retained acc."),
    "validation_score": ScoreName("Validation score", "Val. score"),
    "validation_accuracy": ScoreName("Validation accuracy", "Val. acc."),
    "validation_macro_f1": ScoreName("Validation macro-F1", "Val. F1"),
    "membership": ScoreName("Membership AUC", "Member. AUC"),
    "noise": ScoreName("Noise canary, z", "Noise z", in_percent=False),
    "twins": ScoreName("Twin canaries, z", "Twins z", in_percent=False),
    "marker": ScoreName("Marker", "Marker"),
    "compute": ScoreName("Compute, in images", "Compute", in_percent=False),
    "seconds": ScoreName("Seconds", "Seconds", in_percent=False),
    "bytes_sent": ScoreName("Megabytes sent", "MB sent", in_percent=False),
}


OF_CLASSIFICATION = (
    "accuracy",
    "macro_f1",
    "balanced_accuracy",
    "validation_accuracy",
    "validation_macro_f1",
)


def score_names(headline: str) -> dict[str, ScoreName]:
    """Return the names of the scores that a table shows, given the task's `headline`.

    That is empty for classification, whose `score` only repeats macro-F1.
    """
    if not headline:
        return {key: name for key, name in SCORE_NAMES.items() if key not in ("score", "validation_score")}
    return {key: name for key, name in SCORE_NAMES.items() if key not in OF_CLASSIFICATION} | {
        "score": ScoreName(headline, headline),
        "accuracy_forgotten": ScoreName(f"{headline} of the forgotten classes", "Forgotten classes"),
        "accuracy_retained": ScoreName(f"{headline} of the retained classes", "Retained classes"),
        "validation_score": ScoreName(f"Validation {headline}", f"Val. {headline}"),
    }


def headline_key(headline: str) -> str:
    """Return the key under which a table shows the score `headline`, which is empty for classification."""
    return "score" if headline else "macro_f1"


def of_one_class(headline: str) -> str:
    """Return what the score `headline`, which is a mean over the classes, is called for one of them."""
    return "AP" if headline == "mAP" else headline.removeprefix("Macro-")


def metric_name(name: str) -> str:
    """Return the column of a user's metric, which is the function's part of its `name` in the settings."""
    return name.rpartition(":")[2]
