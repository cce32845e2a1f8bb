"""Turns a JPEG, PNG, TIFF or DICOM file into 8-bit RGB pixels."""
