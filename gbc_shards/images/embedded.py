"""Take the embedded data out of an image file, leaving its coded pixels as they are."""

import struct
from collections.abc import Iterator

from PIL import ExifTags

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
START_OF_SCAN = 0xDA
_APPLICATION_MARKERS = range(0xE0, 0xF0)
_COLOUR_SEGMENTS = (b"JFIF", b"Adobe", b"ICC_PROFILE")


def without_embedded_data(data: bytes) -> bytes:
    """Remove EXIF, XMP, texts and previews from a JPEG, PNG or AVIF. Any other file comes back as it is."""
    if data.startswith(_PNG):
        return _PNG + b"".join(chunk for chunk in _png_chunks(data) if chunk[4:8] in _PNG_PIXEL_CHUNKS)
    if data[4:8] == b"ftyp":
        return data.replace(b"Exif", b"skip", 1)  # the item's type: decoders pass over one that they do not know
    kept = [data[:2]]
    for marker, start, stop in jpeg_segments(data):
        if marker == START_OF_SCAN:
            return b"".join([*kept, data[start:]])
        if marker not in _APPLICATION_MARKERS or data.startswith(_COLOUR_SEGMENTS, start + 4):
            kept.append(data[start:stop])
    return data


def with_orientation_reset(data: bytes, exif: bytes, orientation: int) -> bytes:
    """Set a JPEG's EXIF orientation to "upright", if the tag has its usual form."""
    layout = "<HHIH" if exif[6:8] == b"II" else ">HHIH"
    old, new = (struct.pack(layout, ExifTags.Base.Orientation, 3, 1, value) for value in (orientation, 1))
    return data.replace(exif, exif.replace(old, new, 1), 1)


def jpeg_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker, start and end of each segment, up to the header of the first scan."""
    at = 2
    while data.startswith(b"\xff\xd8") and data[at : at + 1] == b"\xff" and data[at + 1 : at + 2] >= b"\xc0":
        marker, stop = data[at + 1], at + 2 + int.from_bytes(data[at + 2 : at + 4])
        yield marker, at, stop
        if marker == START_OF_SCAN:
            return
        at = stop


def _png_chunks(data: bytes) -> Iterator[bytes]:
    at = len(_PNG)
    while at < len(data):
        stop = at + 12 + int.from_bytes(data[at : at + 4])
        yield data[at:stop]
        at = stop
