"""A small run on a hospital's table, whose data a test can change as a hospital would."""

import numpy as np

from iff_fcu_app import api
from iff_fcu_app.core.config import DicomRules
from iff_fcu_app.data.decoding.images import decode
from tests.support.helpers import (
    CLINIC_CLASSES,
    CLINICS,
    assign,
    do,
    edit,
    here,
    noise,
    of_clinic,
    open_sites,
    tiny,
    with_rows,
    write_clinic,
)

GRAZ, MARY, ZURICH = CLINICS
PART = f"{GRAZ} (part 1)"


def pixels_of(file, size=16):
    return decode(file, size, DicomRules()).pixels.tobytes()


class Study:
    """A trained run on a table, where the images 2k and 2k+1 are patient pk's."""

    def __init__(self, folder, *overrides):
        self.table, self.run = write_clinic(folder / "clinic"), folder / "run"
        self.settings = (*of_clinic(self.table), f"marker.sites=[{GRAZ}]", "marker.share=0.25", *overrides)
        do("train", self.run, *self.settings)
        assignment, self.graz = assign(tiny(*self.settings)), open_sites(tiny(*self.settings))[0]
        self.rows = assignment.rows[GRAZ].tolist()
        self.trained, self.held_out = self.rows[2] // 2, self.rows[-1] // 2

    def files(self, patient):
        return [self.table.parent / "images" / f"{2 * patient + n:02}.png" for n in (0, 1)]

    def pixels(self, patient):
        images = np.concatenate([split.images for split in self.graz.splits.values()])
        return {images[self.rows.index(2 * patient + n)].tobytes() for n in (0, 1)}

    def delete(self, patient):
        for file in self.files(patient):
            file.unlink()
        edit(self.table, with_rows(lambda rows: [row for row in rows if not row.endswith(f",p{patient}")]))

    def unlearn(self, **keywords):
        return here(api.unlearn, self.run, **{"site": GRAZ, "insist": True} | keywords)

    def add(self, site, patient, *names, label=CLINIC_CLASSES[0]):
        """Gives a patient a new scan for each name, and returns their files."""
        files = [self.table.parent / "images" / f"{name}.png" for name in names]
        for file in files:
            self.list(noise(file, list(file.name.encode())), site, patient, label)
        return files

    def list(self, file, site, patient, label=CLINIC_CLASSES[0]):
        edit(self.table, lambda text: f"{text.rstrip()}\nimages/{file.name},{label},{site},{patient}\n")

    def add_site(self, site, patients=12):
        """Returns the files of a new site, with two images for each patient."""
        return [
            file
            for n in range(patients)
            for file in self.add(site, f"q{n}", f"{site}-{n}-a", f"{site}-{n}-b", label=CLINIC_CLASSES[n % 2])
        ]

    def grow(self, to_round=3, **keywords):
        return here(
            api.train_more,
            self.run,
            **{"to_round": to_round, "accept_new_data": True, "insist": True} | keywords,
        )

    def splits(self):
        return {image.path: (image.site, image.split) for image in api.partition(self.run, progress=False)}
