"""Every method side by side on one Origin, with the probes of benchmarks/probes.py as columns.

`compare` makes and audits the models, and the probes then read them with plain PyTorch. Each seed's figures
are stored in the folder --keep, so seeds can run in processes of their own, and a repeated command only
prints the table. From the project's root:

    python -m benchmarks.side_by_side digits --keep runs/side-by-side --set sites.count=3
"""

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from PIL import Image

from benchmarks.forgetting import Figures, as_markdown, model_in
from benchmarks.in_process import LOCAL
from benchmarks.probes import Probes
from benchmarks.tables import Images, read_preset, write_study
from iff_fcu_app import api
from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.report.comparison import TrialRow

ORIGIN, RETRAINS = "origin", "retrains"
OF_COMPARE = ("accuracy", "macro_f1", "error_retain", "error_forget", "deviation", "marker", "seconds")


def set_public_aside(images: Images, share: float, seed: int, folder: Path) -> Images:
    """Write a `share` of the training patients' images into `folder`, and return all other images.

    This comes before the probes are planted, so that no public image has a trigger or noise.
    """
    patients = np.unique(images.group[images.split == "train"])
    public = np.random.default_rng(seed).choice(patients, round(share * len(patients)), replace=False)
    is_public = np.isin(images.group, public) & (images.split == "train")
    folder.mkdir()
    private = {pixels.tobytes() for pixels in images.pixels[~is_public]}
    for row in np.flatnonzero(is_public):
        if images.pixels[row].tobytes() not in private:  # the RSNA slices have copies
            Image.fromarray(images.pixels[row]).save(folder / f"{row}.png")
    return images[~is_public]


def measure_seed(seed: int, folder: Path, arguments: argparse.Namespace) -> dict[str, list[Figures]]:
    """Return the figures of Origin, of each retrain and of each method's model, by the row's name."""
    overrides = [*LOCAL, f"seed={seed}", f"sites.seed={seed}", f"marker.sites=[{arguments.site}]"]
    overrides += arguments.overrides
    images, classes = read_preset(arguments.conf, overrides)
    if share := load_settings(arguments.conf, overrides).sites.public_share:
        images = set_public_aside(images, share, seed, folder / "public")
        overrides += [f"unlearn.public-path={folder / 'public'}"]
    probes = Probes(images, arguments.site, seed)
    study = write_study(folder, probes.table, classes, arguments.conf, overrides, splits=True)
    run = api.train(study, out=folder / "run", progress=arguments.verbose).run

    models: dict[str, list[tuple[Path, TrialRow]]] = {}
    known: set[Path] = set()
    for methods, own_settings in [(arguments.methods, []), *((a[:1], a[1:]) for a in arguments.also)]:
        rows = api.compare(
            run,
            sites=arguments.site,
            methods=methods,
            retrains=arguments.retrains,
            overrides=[*LOCAL, *own_settings],
            progress=arguments.verbose,
        ).trials
        if not models:
            models[ORIGIN] = [(run / "model.safetensors", rows[0])]
            files = sorted(run.glob("retrains/*/*/model.safetensors"))
            references = [row for row in rows if row.role == "reference"]
            models[RETRAINS] = list(zip(files, references, strict=True))
        records = set(run.rglob("trial.json")) - known
        known |= records
        folders = {json.loads(r.read_text())["settings"]["unlearn"]["method"]: r.parent for r in records}
        for row in rows:
            if row.role == "candidate" and row.status == "done":
                name = " ".join([row.model, *own_settings])
                models[name] = [(folders[row.model] / "model.safetensors", row)]
            elif row.role == "candidate":
                print(f"Seed {seed} has no figures for {row.model} ({row.status}): {row.note}")

    retraining = fmean(row.compute for _, row in models[RETRAINS])
    return {
        name: [probes.score(model_in(run, file)) | reported(row, retraining) for file, row in each]
        for name, each in models.items()
    }


def reported(row: TrialRow, retraining: float) -> Figures:
    """Return what `compare` reports in `row`. The cost is in percent of the compute of `retraining`."""
    figures = {key: getattr(row, key) for key in (*OF_COMPARE, "verdict")}
    figures |= {"cost": 100 * row.compute / retraining, "MB sent": row.bytes_sent / 1e6}
    return {key: value for key, value in figures.items() if value is not None}


def stored(files: Sequence[Path]) -> dict[str, list[Figures]]:
    """Return the figures of all models in the seeds' `files`, by the row's name."""
    models = defaultdict(list)
    for file in files:
        for name, figures in json.loads(file.read_text()).items():
            models[name] += figures
    return models


def main(words: Sequence[str] | None = None) -> dict[str, list[Figures]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("conf")
    parser.add_argument("--keep", type=Path, required=True, help="A folder for these settings' figures.")
    parser.add_argument("--site", default="site-1", help="The leaving site.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5])
    parser.add_argument("--retrains", type=int, default=2)
    parser.add_argument("--methods", nargs="+", default=(), help="By default, all that `compare` tries.")
    parser.add_argument(
        "--also", nargs="+", type=str.split, default=(), help="Each is a method and settings of its own."
    )
    parser.add_argument("--verbose", action="store_true", help="Show the progress.")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    arguments = parser.parse_args(words)

    torch.set_num_threads(1)
    arguments.keep.mkdir(parents=True, exist_ok=True)
    files = {seed: arguments.keep / f"seed-{seed}.json" for seed in arguments.seeds}
    for seed, file in files.items():
        if not file.exists():
            with tempfile.TemporaryDirectory() as scratch:
                file.write_text(json.dumps(measure_seed(seed, Path(scratch), arguments), indent=1))
    models = stored(list(files.values()))
    print(as_markdown(models))
    return models


if __name__ == "__main__":
    main()
