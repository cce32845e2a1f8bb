"""How preparation, a site's memory and the label table's reading grow with the data, on generated files.

python -m benchmarks.scale 10000 100000
"""

import os
import resource
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.timing import alone
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.preparation import prepare
from iff_fcu_app.data.readers.rsna_ich import KINDS, read_labels
from iff_fcu_app.data.sites import PreparedSites

RSNA_SLICES = 752_803


def write_images(folder: Path, count: int) -> Path:
    """JPEGs of 200 x 150, at two sites, with two to a patient."""
    random, rows = np.random.default_rng(0), ["path,label,site,group"]
    for number in range(count):
        image = Image.fromarray(random.integers(0, 256, (15, 20, 3), dtype=np.uint8))
        image.resize((200, 150)).save(folder / f"{number}.jpg")
        rows.append(f"{number}.jpg,{number // 2 % 7},{'AB'[number // 2 % 2]},{number // 2}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder / "labels.csv"


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def preparation(settings: Settings) -> tuple[float, float, PreparedSites]:
    began = time.monotonic()
    sites = prepare(Assignment(settings.data, settings.sites, None, lambda *_: None), lambda *_: None).sites
    return time.monotonic() - began, peak_mb(), sites


def site_memory(settings: Settings, sites: PreparedSites) -> float:
    """The most memory that no file backs, in MB, while a site trains a round and scores its images."""
    from clients.train import TrainClient
    from iff_fcu_app.core.messages import CallHeader
    from iff_fcu_app.ml.models import describe_model, initial_weights

    samples, finished = [], threading.Event()

    def sample() -> None:
        while not finished.wait(0.02):
            samples.append(int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]))

    spec = describe_model(settings, sites.classes)
    weights = [array for _, array in sorted(initial_weights(spec, pretrained=False, seed=0).items())]
    header = CallHeader(client="", settings=settings, spec=spec, site_registry=None)
    threading.Thread(target=sample).start()
    client = TrainClient("A", sites.names, lambda: sites.open("A"), header, {})
    client.evaluate(
        client.fit(weights, {"seed": 0, "learning-rate": 1e-3, "steps": settings.train.local_steps})[0], {}
    )
    finished.set()
    return max(samples) / 1000


def table_reading(path: Path) -> tuple[float, float]:
    began = time.monotonic()
    assert len(read_labels(path)) == RSNA_SLICES
    return time.monotonic() - began, peak_mb()


def main() -> None:
    for count in map(int, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["IFF_FCU_CACHE"] = f"{scratch}/.cache"
            data = ["data.format=table", f"data.path={write_images(Path(scratch), count)}"]
            settings = load_settings("isic2018-cpu", [*data, "sites.split=column"])
            (cold, peak, sites), (warm, _, _) = alone(preparation, settings), alone(preparation, settings)
            print(
                f"{count:,} images: prepared in {cold:.1f} s with {peak:.0f} MB, and again in {warm:.1f} s. "
                f"A site with half of them takes {alone(site_memory, settings, sites):.0f} MB.",
                flush=True,
            )
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as table:
        table.write("ID,Label\n")
        for number in np.random.default_rng(0).choice(16**9, RSNA_SLICES, replace=False):
            table.writelines(f"ID_{number:09x}_{kind},{int(number % 7 == 0)}\n" for kind in KINDS)
        table.flush()
        seconds, peak = alone(table_reading, Path(table.name))
        print(f"{6 * RSNA_SLICES:,} label rows: read in {seconds:.1f} s with {peak:.0f} MB.")


if __name__ == "__main__":
    main()
