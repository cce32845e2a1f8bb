"""What does a method really forget? One site teaches five things that no method is told about.

benchmarks/probes.py plants and scores them. One Origin serves two requests: for the whole site, and for the
five patients who hold all that was taught. With --requests ten, ten patients leave one after the other.
The other tasks have benchmarks/task_probes.py, and only the whole site can leave. A candidate can also be one
of benchmarks/controls.py. Every job runs through the public API, and every model is read from its run
folder with plain PyTorch. From the project's root:

    python -m benchmarks.forgetting digits --memorise --set sites.count=3 --set sites.split=iid
"""

import argparse
import json
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean

import numpy as np
import timm
import torch
from safetensors.torch import load_file

from benchmarks.controls import CONTROLS
from benchmarks.counting import counting
from benchmarks.in_process import LOCAL
from benchmarks.probes import PATIENTS, TRIGGERS, Logits, Probes
from benchmarks.tables import read_preset, write_study
from benchmarks.task_probes import TaskProbes
from iff_fcu_app import api
from iff_fcu_app.core.config import CLASSIFICATION
from iff_fcu_app.core.config_io import load_settings

# The presets hardly memorise their images, and this schedule does.
MEMORISE = ("train.rounds=30", "train.local-steps=15", "train.augment=[]")
CANDIDATES = ("auto", "iff-fcu unlearn.retain-source=local", "finetune", "scratch")
REQUESTS = ("site", "patients", "ten")

Figures = dict[str, float | str]


def model_in(run: Path, file: Path) -> Logits:
    """Load the weights in `file` as docs/models.md shows it."""
    spec = json.loads((run / "model.json").read_text())
    name, arguments = spec["architecture"], spec["arguments"]
    model = resolve_name(name)(**arguments) if ":" in name else timm.create_model(name, **arguments)
    model.eval().load_state_dict(load_file(file))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device)
    mean, std = (torch.tensor(spec[key], dtype=torch.float64, device=device) for key in ("mean", "std"))

    @torch.no_grad()
    def logits(pixels: np.ndarray) -> np.ndarray:
        outputs = []
        for batch in torch.tensor(pixels).split(128):
            inputs = (batch.to(device).double() / 255 - mean) / std
            outputs.append(model(inputs.float().movedim(-1, 1)))
        return torch.cat(outputs).cpu().double().numpy()

    return logits


def removals(request: str, probes: Probes, leaving: str) -> list[tuple[str, list[str] | None]]:
    """Return the site and the patients of each removal that makes up `request`."""
    if request != "ten":
        return [(leaving, PATIENTS if request == "patients" else None)]
    # The five patients leave one by one, and after each of them leaves a patient of another site.
    others = probes.table[(probes.table.site != leaving) & (probes.table.split == "train")]
    _, first_rows = np.unique(others.group, return_index=True)
    rows = np.random.default_rng(0).choice(first_rows, len(PATIENTS), replace=False)
    in_turn = []
    for patient, row in zip(PATIENTS, rows, strict=True):
        in_turn += [(leaving, [patient]), (others.site[row], [others.group[row]])]
    return in_turn


def measure_request(
    origin: Path, probes: Probes | TaskProbes, request: str, arguments: argparse.Namespace
) -> Iterator[tuple[str, Figures]]:
    """Yield the figures of each candidate, and then those of each retrain."""
    run = origin.with_name(request)
    for candidate in arguments.candidates:
        method, *overrides = candidate.split()
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(origin, run)
        seconds = 0
        with counting() as passes:
            for site, patients in removals(request, probes, arguments.site):
                summary = api.unlearn(
                    run,
                    site=site,
                    patients=patients,
                    method=CONTROLS.get(method, method),
                    insist=True,
                    overrides=[*LOCAL, *overrides],
                    progress=False,
                )
                seconds += summary.rows[-1].seconds
        figures: Figures = {**probes.score(model_in(run, run / "model.safetensors"))}
        if summary.task != CLASSIFICATION:
            row = summary.rows[-1]
            figures |= {"forgotten cases": 100 - row.error_forget, summary.headline: row.score}
        figures |= {"trained on": passes.trained, "seconds": seconds}
        if arguments.later:
            figures |= triggers_later(run, probes, summary.training.rounds)
        yield candidate, figures | {"verdict": summary.audit.verdict}
        if arguments.verbose:
            print("   ", *summary.audit.reasons, sep="\n    ")

    # The retrains come last, so that each verdict above is the one that `unlearn` prints by itself.
    if not arguments.retrains:
        return
    with counting() as passes:
        summary = api.audit(run, retrains=arguments.retrains, overrides=LOCAL, progress=False)
    if arguments.verbose:
        print(f"    Against the retrains: {summary.audit.verdict}", *summary.audit.reasons, sep="\n    ")
    for file in sorted(run.glob("retrains/*/*/model.safetensors")):
        cost = {"trained on": passes.trained / arguments.retrains, "seconds": summary.rows[1].seconds}
        yield "retrains", {**probes.score(model_in(run, file)), **cost}


def triggers_later(run: Path, probes: Probes | TaskProbes, rounds: int) -> Figures:
    """Return how often the triggers fire after further training for half of the first training's `rounds`."""
    later = shutil.copytree(run, run.with_name("later"))
    api.train_more(later, to_round=rounds + max(1, rounds // 2), overrides=LOCAL, progress=False)
    scores = probes.score(model_in(later, later / "model.safetensors"))
    shutil.rmtree(later)
    return {f"{name} later": scores[name] for name in TRIGGERS}


def measure_seed(
    seed: int, folder: Path, arguments: argparse.Namespace
) -> Iterator[tuple[str, str, Figures]]:
    """Yield the request, the model's name and its figures, for every model of one seed."""
    overrides = [*LOCAL, f"seed={seed}", f"sites.seed={seed}", f"marker.sites=[{arguments.site}]"]
    overrides += ["audit.retrains=0", *(MEMORISE if arguments.memorise else ()), *arguments.overrides]
    images, classes = read_preset(arguments.conf, overrides)
    teaching = (arguments.site, seed, arguments.split, not arguments.no_triggers)
    if arguments.task == CLASSIFICATION:
        probes = Probes(images, *teaching)
    else:
        probes = TaskProbes(images, arguments.task, len(classes), *teaching)
    study = write_study(folder, probes.table, classes, arguments.conf, overrides, splits=True)
    origin = api.train(study, out=folder / "origin", progress=False).run
    for request in arguments.requests:
        yield request, "origin", {**probes.score(model_in(origin, origin / "model.safetensors"))}
        for name, figures in measure_request(origin, probes, request, arguments):
            yield request, name, figures


def as_markdown(models: dict[str, list[Figures]]) -> str:
    """Return a table with each model's means, and the counts of its verdicts."""
    columns = list(dict.fromkeys(key for runs in models.values() for key in runs[0] if key != "verdict"))
    lines = [f"| model | {' | '.join(columns)} | verdicts |", f"|---|{'--:|' * len(columns)}---|"]
    for name, runs in models.items():
        means = [f"{fmean(run[key] for run in runs):.1f}" if key in runs[0] else "" for key in columns]
        verdicts = Counter(run["verdict"] for run in runs if "verdict" in run)
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
        lines.append(f"| {name} | {' | '.join(means)} | {counts} |")
    return "\n".join(lines)


def main(words: Sequence[str] | None = None) -> dict[str, dict[str, list[Figures]]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("conf")
    parser.add_argument("--site", default="site-1", help="The leaving site.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--retrains", type=int, default=2)
    parser.add_argument("--memorise", action="store_true", help="Train with a schedule that memorises.")
    parser.add_argument("--requests", nargs="+", choices=REQUESTS, default=REQUESTS[:2])
    parser.add_argument(
        "--candidates", nargs="+", default=CANDIDATES, help="Each is a method and its settings."
    )
    parser.add_argument("--split", choices=["test", "validation"], default="test", help="Tune on validation.")
    parser.add_argument("--later", action="store_true", help="Score the triggers after further training too.")
    parser.add_argument(
        "--no-triggers", action="store_true", help="Score the triggers without teaching them."
    )
    parser.add_argument("--verbose", action="store_true", help="Print the reasons for each verdict.")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    arguments = parser.parse_args(words)
    arguments.task = load_settings(arguments.conf, arguments.overrides).data.task
    if arguments.task != CLASSIFICATION and list(arguments.requests) != ["site"]:
        parser.error("Outside classification, the whole site has the habit. Add --requests site.")

    torch.set_num_threads(1)
    results = {request: defaultdict(list) for request in arguments.requests}
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            for request, name, figures in measure_seed(seed, Path(scratch), arguments):
                results[request][name].append(figures)
                rounded = {key: v if isinstance(v, str) else round(float(v), 1) for key, v in figures.items()}
                print(seed, request, name, json.dumps(rounded), flush=True)
    for request, models in results.items():
        print(f"\nThe request for the {request}:\n\n{as_markdown(models)}")
    return results


if __name__ == "__main__":
    main()
