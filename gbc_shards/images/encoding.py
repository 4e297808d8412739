"""Re-encode an image as `[<short edge>-]<codec>-q<quality>`."""

import io
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import PIL
from PIL import Image, features

from gbc_shards.errors import DataError, GbcError
from gbc_shards.images.normalizing import plain_without_encoding
from gbc_shards.images.pixels import Size, decode_rgb

AVIF_SPEED = 6
_RESIZER = "cykooz-resizer"  # a SIMD Lanczos that starts no thread, and whose pixels do not depend on the processor
_SPEC = re.compile(r"(?:(\d{1,5})-)?(avif|webp|jpe?g)-q(\d{1,3})")
# Rough, at quality 100, and only for deciding how many files to make.
_BYTES_PER_PIXEL = {"avif": 0.25, "webp": 0.25, "jpeg": 0.4}


@dataclass(frozen=True)
class Encoding:
    """A codec, a quality, and the short edge to which larger images shrink."""

    codec: str
    quality: int
    short_edge: int | None = None
    speed: int = AVIF_SPEED

    @classmethod
    def parse(cls, text: str, what: str) -> "Encoding":
        match = _SPEC.fullmatch(text.strip().lower())
        if not match or int(match[3]) > 100 or (match[1] and not int(match[1])):
            raise GbcError(
                f"{what} is {text!r}. Write [<short edge>-]<codec>-q<quality>, such as 384-webp-q80, "
                "with avif, webp or jpeg and a quality from 0 to 100."
            )
        return cls(match[2].replace("jpg", "jpeg"), int(match[3]), int(match[1]) if match[1] else None)

    def __str__(self) -> str:
        return (f"{self.short_edge}-" if self.short_edge else "") + f"{self.codec}-q{self.quality}"

    def size_of(self, width: int, height: int) -> tuple[int, int]:
        """Return the size that an image gets. It is never enlarged or cropped."""
        if not self.short_edge or min(width, height) <= self.short_edge:
            return width, height
        scale = self.short_edge / min(width, height)
        return round(width * scale), round(height * scale)

    def header(self) -> dict[str, Any]:
        fields = {"codec": self.codec, "quality": self.quality, "short_edge": self.short_edge}
        return fields | ({"speed": self.speed} if self.codec == "avif" else {})

    def libraries(self) -> dict[str, str]:
        """Return the versions of the libraries that the bytes depend on."""
        return {
            "pillow": PIL.__version__,
            self.codec: str(features.version(self.codec.replace("jpeg", "libjpeg_turbo"))),
            **self.resizer(),
        }

    def resizer(self) -> dict[str, str]:
        """Return the library that shrinks the images. Empty without a short edge, and where Pillow does it."""
        version = _resizer_version() if self.short_edge else None
        return {_RESIZER: version} if version else {}

    def expected_bytes(self, pixels: float) -> float:
        pixels = min(pixels, 1.5 * self.short_edge**2) if self.short_edge else pixels
        return pixels * _BYTES_PER_PIXEL[self.codec] * max(self.quality / 100, 0.5) ** 2

    def recode(self, data: Any, codec: str, width: int, height: int) -> Any:
        if self == TRAINER_JPEG and codec == "jpeg":
            kept = plain_without_encoding(data, (width, height))
            if kept and kept[1] == "jpeg":
                return kept[0]
        return self.encode(self.resized(decode_rgb(data, codec, (width, height))))

    def resized(self, image: Image.Image) -> Image.Image:
        """Shrink an RGB image to `size_of` its size, keeping its colour profile."""
        size = self.size_of(*image.size)
        return image if size == image.size else _lanczos(image, size)

    def encode(self, image: Image.Image) -> bytes:
        # AVIF's bytes depend on the number of threads.
        options: dict[str, Any] = {"speed": self.speed, "max_threads": 1} if self.codec == "avif" else {}
        options["icc_profile"] = image.info.get("icc_profile")
        try:
            image.save(buffer := io.BytesIO(), self.codec, quality=self.quality, **options)
        except (OSError, ValueError, RuntimeError) as error:
            problem = f"the {image.width}x{image.height} image cannot be written as {self.codec} ({error})"
            raise DataError(problem, "Choose another codec, or a short edge.") from None
        return buffer.getvalue()


TRAINER_JPEG = Encoding("jpeg", 95)


def parse_image(text: str) -> str:
    """Check the `image` argument and spell it the standard way, so that equal settings compare equal."""
    text = text.strip().lower()
    return text if text in ("keep", "none") else str(Encoding.parse(text, "`image`, which can also be keep or none,"))


def check_worker_libraries(own: dict[str, str], planned: dict[str, str]) -> None:
    """Refuse to make images on a worker whose libraries are not those that the run was planned with."""
    if own != planned:
        raise GbcError(f"A worker has {own}, but this machine {planned}. Install the same on all.")


@cache  # an upgrade does not change the code that this process has loaded
def _resizer_version() -> str | None:
    """Return the resizer's version, or None where it has no wheel, as on Linux on ARM."""
    from importlib import metadata

    try:
        return metadata.version(_RESIZER)
    except metadata.PackageNotFoundError:
        return None


def _lanczos(image: Image.Image, size: Size) -> Image.Image:
    if not _resizer_version():
        return image.resize(size, Image.Resampling.LANCZOS)
    from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

    # The pixels are copied, since `resize_pil` reaches into Pillow's private structures.
    source, target = ImageData(*image.size, PixelType.U8x3, image.tobytes()), ImageData(*size, PixelType.U8x3)
    Resizer().resize(source, target, ResizeOptions(ResizeAlg.convolution(FilterType.lanczos3)))
    resized = Image.frombytes("RGB", size, target.get_buffer())
    resized.info = image.info.copy()
    return resized
