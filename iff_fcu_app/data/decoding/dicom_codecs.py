"""A pydicom plugin for the compressed syntaxes that Pillow cannot decode.

pydicom's own choices for lossless JPEG, which CT archives often use, are a GPL library and GDCM, which
aborts the process on some damaged files. imagecodecs is BSD-licensed, and raises.
"""

from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder

JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
JPEG_2000 = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
END_OF_IMAGE = b"\xff\xd9"
# pydicom looks in a plugin for this name and for `is_available`.
DECODER_DEPENDENCIES = dict.fromkeys((*JPEG, *JPEG_LS, *JPEG_2000), ("imagecodecs",))


def register() -> None:
    """Add this plugin to pydicom's decoder for each transfer syntax that it handles."""
    for syntax in DECODER_DEPENDENCIES:
        get_decoder(syntax).add_plugin("imagecodecs", (__name__, "decode_frame"))


def is_available(syntax: str) -> bool:
    """Tell pydicom whether this plugin can decode the transfer `syntax`."""
    return syntax in DECODER_DEPENDENCIES


def decode_frame(frame: bytes, runner: Any) -> bytes:
    """Return the pixels of one compressed `frame`, which pydicom's `runner` describes."""
    if END_OF_IMAGE not in frame[-16:]:  # libjpeg would fill in what is missing
        raise ValueError("the pixel data is cut short")
    if runner.transfer_syntax in JPEG:
        # The colour space is left as stored, for pydicom to convert.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        pixels = imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace=space)
    elif runner.transfer_syntax in JPEG_LS:
        pixels = imagecodecs.jpegls_decode(frame)
    else:
        pixels = imagecodecs.jpeg2k_decode(frame)
    runner.set_option("planar_configuration", 0)
    return bytes(pixels.astype(runner.pixel_dtype).tobytes())
