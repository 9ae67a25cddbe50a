"""An image's reference to the bytes of its file, and those to its size or its pixels."""

import base64
import io
import tempfile
import warnings
from pathlib import Path

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from packer.errors import InvalidRecord, PackerError
from packer.store.remote import Remote
from packer.urls import is_url, shown

MAX_PIXELS = 80_000_000  # from 89 million on, Pillow takes a file for an attack
MAX_BYTES = 64 << 20
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
FETCHED = ("http", "https", "s3", "gs", "az", "hf")
QUARTER_TURNS = (5, 6, 7, 8)  # of EXIF's orientations
PNG_METADATA = (b"eXIf", b"type exif", b"adobe.xmp")
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
DEEP_MODES = ("I", "F")  # RGB would clip their values, and so be all white or all black


def bad_image(reference: str | bytes, fault: str, way_out: str = "Fix or remove the record") -> InvalidRecord:
    name = "an inline image" if is_inline(reference) else f"the image {shown(str(reference))!r:.200}"
    return InvalidRecord("bad_image", f"{name} {fault}.", way_out)


def is_inline(reference: str | bytes) -> bool:
    return isinstance(reference, bytes) or reference.startswith("data:")


def bytes_of(reference: str | bytes, folder: Path | None, may_fetch: bool) -> bytes:
    """`folder` is resolved. It is None for data that is no file on this machine."""
    if isinstance(reference, bytes):
        return reference
    try:
        if is_inline(reference):
            return base64.b64decode(reference.partition(",")[2])
        if is_url(reference) and not reference.startswith("file://"):
            return _fetched(reference, may_fetch)
        if folder is None:
            raise bad_image(reference, "is a path, and the data has no folder", "Name one with --image-folder")
        path = (folder / reference.removeprefix("file://")).resolve()
        if not path.is_relative_to(folder):
            way_out = "Name a folder that holds it with --image-folder and give its path from there, or copy it in"
            raise bad_image(reference, f"lies outside {folder}", way_out)
        if not path.is_file():
            raise bad_image(
                reference, f"is not in {folder}", "Name the folder that its path starts in with --image-folder"
            )
        _require_small(reference, path.stat().st_size)
        return path.read_bytes()
    except (OSError, ValueError, RuntimeError, PackerError) as error:  # a loop of links is a RuntimeError
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
        raise bad_image(reference, f"cannot be read ({cause})") from None


def _fetched(url: str, may_fetch: bool) -> bytes:
    if not may_fetch:
        raise bad_image(url, "is a URL", "Pass --fetch-images to download such images")
    remote = Remote(url)
    if remote.scheme not in FETCHED:
        raise bad_image(url, f"is a URL of another kind than {', '.join(FETCHED)}")
    if (found := remote.find()) is None:
        raise bad_image(url, "is missing")
    _require_small(url, found.size or 0)
    with tempfile.TemporaryDirectory() as scratch:
        remote.download(path := Path(scratch, "image"))
        _require_small(url, path.stat().st_size)
        return path.read_bytes()


def _require_small(reference: str, size: int) -> None:
    if size > MAX_BYTES:
        raise bad_image(reference, f"has {size:,} bytes, over the limit of {MAX_BYTES:,}", "Scale it down")


def size_of(data: bytes, reference: str | bytes) -> tuple[int, int]:
    """Its width and height once it is turned upright. Raises unless the file is whole."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            size = _upright_size(image, data)
    except Image.DecompressionBombError:
        raise bad_image(reference, f"has more than {MAX_PIXELS:,} pixels", "Scale it down") from None
    except UnidentifiedImageError:
        raise bad_image(reference, f"is damaged, or is none of {', '.join(FORMATS)}") from None
    except Exception as error:  # each format raises its own
        raise bad_image(reference, f"is damaged or cut short ({error})") from None
    if image.mode.startswith(DEEP_MODES):
        raise bad_image(reference, "is grey with more than 8 bits a pixel", "Scale its values to 8 bits")
    return size


def _upright_size(image: Image.Image, data: bytes) -> tuple[int, int]:
    """The common formats show that they are whole with no pixel decoded. WebP has done so on opening."""
    if image.format == "PNG" and not any(word in data for word in PNG_METADATA):
        image.verify()  # the checksum of each chunk, up to the last
        return image.size
    if image.format not in ("JPEG", "MPO", "WEBP"):
        return decoded(data).size
    # The headers, with any thumbnail, have been read.
    if image.format != "WEBP" and data.find(b"\xff\xd9", image.fp.tell()) < 0:  # type: ignore[attr-defined]
        raise ValueError("it has no end marker")
    is_turned = image.getexif().get(ExifTags.Base.Orientation) in QUARTER_TURNS
    return (image.height, image.width) if is_turned else image.size


def blank(width: int, height: int) -> Image.Image:
    return Image.new("RGB", (width, height), "white")  # Idefics takes pixels that are all 0 for padding


def thumbnail(data: bytes) -> str:
    """As a `data:` URL."""
    image, file = decoded(data), io.BytesIO()
    image.thumbnail((96, 96))
    image.save(file, "JPEG", quality=60)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def decoded(data: bytes) -> Image.Image:
    """Upright, and on white. With its transparency merely dropped, a black drawing would be all black."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=FORMATS))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def as_part(image: Image.Image) -> dict[str, str]:
    """An image that a program holds, with every pixel as it is."""
    file = io.BytesIO()
    ImageOps.exif_transpose(image).save(file, "PNG" if image.mode in PNG_MODES else "TIFF")
    return {"type": "image", "bytes": base64.b64encode(file.getvalue()).decode()}
