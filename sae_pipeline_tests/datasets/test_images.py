import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from sae_pipeline.datasets.decoder import BadFileError
from sae_pipeline.datasets.images.decoding import decode, pillow_settings
from sae_pipeline.datasets.images.squares import square

Y, X = np.mgrid[:24, :32]
COLOUR = np.stack([X * 8, Y * 10, 255 - X * 4], -1).astype(np.uint8)
GREY = COLOUR[..., 0]


def saved(image, form, **options):
    stream = io.BytesIO()
    image.save(stream, form, **options)
    return stream.getvalue()


def pixels(data):
    with pillow_settings():
        return np.asarray(decode(io.BytesIO(data))).astype(int)


@pytest.mark.parametrize(
    "case",
    "JPEG:RGB JPEG:CMYK JPEG:L PNG:RGB PNG:RGBA PNG:P PNG:LA WEBP:RGB WEBP:RGBA BMP:RGB BMP:P BMP:L "  # noqa: SIM905
    "TIFF:RGB TIFF:CMYK TIFF:RGBA TIFF:LAB TIFF:PA TIFF:YCbCr GIF:P GIF:L".split(),
)
def test_every_format_and_mode_gives_the_picture(case):
    form, mode = case.split(":")
    source = Image.fromarray(GREY if mode in ("L", "LA") else COLOUR)
    image = (source.quantize() if mode in ("P", "PA") else source).convert(mode)
    options = {"compression": "tiff_lzw"} if mode == "YCbCr" else {}
    assert np.abs(pixels(saved(image, form, **options)) - np.asarray(source.convert("RGB"))).mean() < 5


@pytest.mark.parametrize(
    ("form", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "i4", 65535), ("TIFF", "f4", 1)],
)
def test_deep_grey_is_rescaled(form, dtype, white):
    image = Image.fromarray((GREY * (white / 255)).astype(dtype))
    assert (pixels(saved(image, form)) == GREY[..., None]).all()


def test_transparency_lies_on_white():
    expected = COLOUR * (GREY[..., None] / 255) + (255 - GREY[..., None])
    assert np.abs(pixels(saved(Image.fromarray(np.dstack([COLOUR, GREY])), "PNG")) - expected).max() <= 1


@pytest.mark.parametrize("form", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(form, orientation):
    turned = COLOUR.transpose(1, 0, 2)
    stored = [COLOUR, COLOUR[:, ::-1], COLOUR[::-1, ::-1], COLOUR[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.array_equal(
        pixels(saved(Image.fromarray(stored[orientation - 1]), form, exif=exif, lossless=True)), COLOUR
    )


def test_damaged_metadata_is_ignored():
    assert np.array_equal(pixels(saved(Image.fromarray(COLOUR), "PNG", exif=b"Exif\0\0not a header")), COLOUR)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF"])
def test_a_truncated_image_is_bad_even_where_pillow_was_told_to_allow_it(form, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = saved(Image.fromarray(COLOUR), form)
    with pytest.raises(BadFileError):
        pixels(data[: len(data) * 9 // 10 - 20])


@pytest.mark.parametrize(("height", "reason"), [(10_001, "250 megapixels"), (10_000, "cannot be decoded")])
def test_the_size_limit_is_read_from_the_header(height, reason):
    data = saved(Image.new("1", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", 25_000, height) + data[24:29]
    with pytest.raises(BadFileError, match=reason):
        pixels(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize("resize", ["bicubic", "bilinear", "nearest_exact"])
def test_resizing_matches_torch(resize):
    source = torch.from_numpy(COLOUR).permute(2, 0, 1)[None].float()
    exact = resize == "nearest_exact"
    expected = torch.nn.functional.interpolate(source, (6, 8), mode=resize.replace("_", "-"), antialias=not exact)
    difference = square(Image.fromarray(COLOUR), 6, resize) - expected[0, :, :, 1:7].numpy()
    assert np.abs(difference).max() <= (0 if exact else 1)


def test_a_sliver_gives_its_middle():
    sliver = np.zeros((2, 100_000, 3), np.uint8)
    sliver[:, 49_990:50_010] = 200
    assert np.array_equal(square(Image.fromarray(sliver), 224, "bicubic"), np.full((3, 224, 224), 200))


def test_pngsuite(data_dir):
    decoded = {path.stem: pixels(path.read_bytes()) for path in (data_dir / "pngsuite").glob("*.png")}
    interlaced = [name for name in decoded if name.startswith("basi")]
    assert len(interlaced) == 15
    for name in interlaced:
        assert np.array_equal(decoded[name], decoded[name.replace("basi", "basn")]), name
    assert len(np.unique(decoded["basn0g16"])) > 100
    for name in (name for name in decoded if name.startswith("tb")):  # their corners are transparent
        assert (decoded[name][0, 0] == 255).all(), name


def test_exif_photos(data_dir):
    upright, *others = (pixels(path.read_bytes()) for path in sorted((data_dir / "exif").glob("*.jpg")))
    assert len(others) == 7
    assert max(np.abs(other - upright).mean() for other in others) < 5


def test_unsigned_32_bit_grey_does_not_wrap_around():
    data = saved(Image.fromarray((GREY.astype(np.uint32) * (2**32 // 248)).view(np.int32)), "TIFF")
    signed, unsigned = (struct.pack("<HHIH", 339, 3, 1, kind) for kind in (2, 1))  # the SampleFormat tag
    assert data.count(signed) == 1
    assert np.abs(pixels(data.replace(signed, unsigned))[..., 0] - GREY / 248 * 255).max() <= 1
