"""Puts a finished comparison into the run folder: its tables, and its part of the report."""

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import JobError
from iff_fcu_app.core.store.files import write_bytes
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.planning.comparison_name import comparison_key, comparison_name
from iff_fcu_app.jobs.planning.trials import plan_trials
from iff_fcu_app.report import export
from iff_fcu_app.report.comparison import Comparison, tabulate
from iff_fcu_app.report.page import write_report


def write_comparison_files(run: RunFolder, settings: Settings, sweep: bool) -> Comparison:
    """Write a finished comparison's tables, update the report, and return the comparison.

    Args:
        run: The run folder.
        settings: The job's resolved settings.
        sweep: Whether the job was `sweep`, and not `compare`.

    Raises:
        JobError: A trial is pending, because a method's file or the run changed while the job ran.
    """
    with run.locked():
        trials = plan_trials(settings, run, sweep)
        if any(trial.pending() for trial in trials):
            raise JobError("A method's file or the run changed while the job ran. Repeat the command.")
        comparison = tabulate(
            trials, comparison_name(run, settings, trials, sweep), comparison_key(run, trials)
        )
        texts = {
            "csv": export.as_csv(comparison),
            "md": export.as_markdown(comparison),
            "tex": export.as_latex(comparison),
            "json": comparison.model_dump_json(indent=2, exclude={"run", "files", "report"}) + "\n",
        }
        files = {run.tables / f"{comparison.name}.{suffix}": text for suffix, text in texts.items()}
        for file in reversed(files):  # the JSON file goes first, since it claims the name
            write_bytes(file, files[file].encode())
        write_report(run, run.report)
    return comparison.model_copy(update={"run": run.path, "files": list(files), "report": run.report})
