import numpy as np
import pydicom
from pydicom import uid


def dicom(values, bits=16, **tags):
    """A CT slice of stored `values`, unless `tags` say otherwise. None removes a tag."""
    values = np.asarray(values)
    file = pydicom.Dataset()
    file.SOPClassUID, file.SOPInstanceUID = uid.CTImageStorage, "1.2.3"
    file.set_pixel_data(values, "RGB" if values.shape[2:] == (3,) else "MONOCHROME2", bits)
    for name, value in ({"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024} | tags).items():
        if value is not None:
            setattr(file, name, value)
    return file


def save(file, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path
