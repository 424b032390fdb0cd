"""What a model is fed, against Pillow's and NumPy's plain way of preparing it."""

import base64
import io
import json
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from inferstream.codecs.base import Lack
from inferstream.codecs.pictures.room import Room
from inferstream.errors import SetupError
from inferstream.schemas.batch import Content
from inferstream.schemas.limits import Limits
from inferstream.schemas.signature import Bounds
from inferstream.schemas.tensor import DTYPES
from tests.codecs.kit import IMAGENET, batch_of, blank, codec_for, encoded, fed, photograph, run, saved, signature
from tests.codecs.pictures import grey_tiff, png, with_bad_scan_header, with_stray_bytes, with_unknown_version


def pixels_codec(width=64, height=48, limits=None, **image):
    model = f"x UINT8 {height} {width} 3 -> y FP32 2"
    return codec_for(model, limits, task="classification", image={"resize": "stretch"} | image)


def upright(file):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")


def difference(ours, reference):
    return abs(ours.astype(float) - np.asarray(reference, float)).mean()


@pytest.mark.parametrize(
    "size", [(224, 224), (448, 448), (150, 100), (451, 300), (640, 480), (1921, 1083), (3000, 230), (300, 900)]
)
@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "lanczos"])
def test_a_jpeg_is_all_but_equal_to_pillows_unless_fast_and_equal_if_exact(size, filter):
    file = saved(photograph("coffee.png", size), "JPEG", quality=90)
    reference = upright(file).resize((224, 224), Image.Resampling[filter.upper()])
    assert difference(fed(pixels_codec(224, 224, filter=filter), {"image": file}), reference) < 0.02
    assert difference(fed(pixels_codec(224, 224, filter=filter, fast=True), {"image": file}), reference) < 1.6
    assert difference(fed(pixels_codec(224, 224, filter=filter, exact=True), {"image": file}), reference) == 0


def test_fine_stripes_do_not_alias():
    stripes = np.tile(127 + 100 * np.sin(np.arange(400) * 2.8), (400, 1)).astype(np.uint8)
    file = saved(Image.fromarray(stripes), "JPEG", quality=100)
    assert fed(pixels_codec(224, 224, fast=True), {"image": file})[:, 4:-4].std() < 12


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("filter", ["bilinear", "bicubic"])
def test_a_picture_is_turned_upright_before_it_is_cropped(orientation, format, filter):
    stored = photograph(size=(301, 203))  # Odd, so that the last decoded pixel is a partial one.
    file = saved(stored, format, orientation, **{"JPEG": {"quality": 95}, "WEBP": {"lossless": True}}.get(format, {}))
    turned = upright(saved(stored, "PNG", orientation))
    size = (71, 48) if turned.width > turned.height else (48, 71)
    left, top = (size[0] - 40) // 2, (size[1] - 40) // 2
    reference = turned.resize(size, Image.Resampling[filter.upper()]).crop((left, top, left + 40, top + 40))
    codec = pixels_codec(40, 40, resize="crop", shortest_edge=48, filter=filter, fast=True)
    assert difference(fed(codec, {"image": file}), reference) < 2.5


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize(("stored", "long_side"), [((903, 601), 384), ((1203, 401), 768)])
def test_a_large_turned_picture_is_rounded_as_if_it_had_been_turned_first(orientation, format, stored, long_side):
    file = saved(photograph(size=stored), format, orientation, compress_level=0)
    size = (long_side, 256) if orientation < 5 else (256, long_side)
    left, top = (size[0] - 224) // 2, (size[1] - 224) // 2
    reference = upright(file).resize(size, Image.Resampling.BICUBIC).crop((left, top, left + 224, top + 224))
    codec = pixels_codec(224, 224, resize="crop", shortest_edge=256, filter="bicubic")
    assert difference(fed(codec, {"image": file}), reference) < 0.02


@pytest.mark.parametrize(
    ("size", "format", "options"),
    [
        ((4032, 3024), "WEBP", {"method": 0}),
        ((5712, 4284), "JPEG", {"progressive": True}),
        ((8160, 6120), "JPEG", {}),
        ((12_000, 9000), "JPEG", {}),
    ],
)
def test_what_phones_take_is_welcome(size, format, options):
    request = {"image": saved(Image.new("RGB", size, (90, 90, 90)), format, 6, **options)}
    assert abs(fed(pixels_codec(224, 224), request).mean() - 90) < 2
    if size[0] < 6000 and format == "JPEG":
        assert fed(codec_for("x BYTES 1 -> y FP32 2", task="classification"), request)[0].startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("file", "level"),
    [
        (grey_tiff(4095, 12), 255),
        (grey_tiff(2048, 12), 128),
        (grey_tiff(0, 16, {262: 0}), 255),
        (grey_tiff(0xC000, 16, {262: 0}), 63),
        (grey_tiff(55, 8, {262: 0}), 200),
        (saved(Image.new("I;16", (8, 8), 300), transparency=300), 255),
    ],
    ids=["12 bits, white", "12 bits, grey", "0 is white", "0 is white, grey", "0 is white, 8 bits", "transparent"],
)
def test_declared_depth_and_polarity_are_honoured(file, level):
    assert np.unique(fed(pixels_codec(), {"image": file})).tolist() == [level]


def palette_with_hole():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 9, 9, 9])
    image.info["transparency"] = 1
    return image


@pytest.mark.parametrize(
    ("image", "format", "colour"),
    [
        *[
            (Image.new("RGB", (8, 8), (200, 30, 90)), f, (200, 30, 90))
            for f in ("JPEG", "PNG", "TIFF", "WEBP", "GIF", "BMP")
        ],
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (Image.new("L", (8, 8), 77), "JPEG", (77, 77, 77)),
        (Image.new("1", (8, 8), 1), "PNG", (255, 255, 255)),
        (Image.new("I;16", (8, 8), 32768), "PNG", (128, 128, 128)),
        (Image.fromarray(np.full((8, 8), 16384, ">u2")), "TIFF", (64, 64, 64)),
        (Image.new("RGBA", (8, 8), (255, 0, 0, 128)), "PNG", (128, 0, 127)),
        (Image.new("LA", (8, 8), (0, 0)), "PNG", (0, 0, 255)),
        (palette_with_hole(), "PNG", (0, 0, 255)),
        (palette_with_hole(), "GIF", (0, 0, 255)),
    ],
    ids=lambda value: getattr(value, "mode", None),
)
def test_every_colour_mode_becomes_rgb(image, format, colour):
    pixels = fed(pixels_codec(background=[0, 0, 255]), {"image": saved(image, format)})
    assert abs(pixels - np.array(colour)).max() <= 3


@pytest.mark.parametrize(
    "write",
    [
        lambda file: base64.b64encode(file).decode(),
        lambda file: base64.encodebytes(file).decode().replace("\n", "\r\n"),
        lambda file: base64.urlsafe_b64encode(file).decode().rstrip("="),
        lambda file: "data:image/png;base64," + base64.b64encode(file).decode(),
    ],
)
@pytest.mark.parametrize("field", ["image", "image_base64"])
def test_base64_as_clients_write_it(write, field):
    image = photograph(size=(64, 48))
    text = write(saved(image) + b"\0")
    assert difference(fed(pixels_codec(), encoded({field: text}, is_json=True)), image) == 0
    assert difference(fed(pixels_codec(), {field: text.encode()}), image) == 0


@pytest.mark.parametrize("model", ["x UINT8 48 64 3 -> y FP32 2", "x BYTES 1 -> y FP32 2"])
@pytest.mark.filterwarnings("ignore:Tag data")
def test_a_cut_off_file_fails_alone(model):
    image = photograph(size=(160, 120))
    files = [saved(image, format) for format in ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF")]
    files += [saved(image, "JPEG", progressive=True), saved(image.convert("CMYK"), "JPEG"), saved(image, "JPEG", 6)]
    cut = [file[: len(file) * part // 100] for file in files for part in (1, 50, 95)]
    cut += [file[: len(file) * 3 // 4] + b"\xff\xd9" for file in (files[0], *files[-2:])]  # Closed properly, yet short.
    codec = codec_for(model, task="classification", labels=["a", "b"])
    answers = run(codec, lambda x: np.zeros((len(x), 2)), *({"image": file} for file in cut + files))
    assert [answer.code for answer in answers[: len(cut)]] == ["invalid_input"] * len(cut)
    assert [answer["score"] for answer in answers[len(cut) :]] == [0.5] * len(files)


@pytest.mark.parametrize("model", ["x UINT8 48 64 3 -> y FP32 2", "x BYTES 1 -> y FP32 2"])
@pytest.mark.parametrize("flaw", [with_bad_scan_header, with_stray_bytes, with_unknown_version])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def test_a_harmless_flaw_does_not_hide_lost_pixels(model, flaw, options):
    file = flaw(saved(photograph(size=(160, 120)), "JPEG", quality=90, **options))
    middle = file.find(b"\xff\xd3") if "restart_marker_rows" in options else len(file) // 2
    damaged = [
        file[:middle] + b"\xff\xd9",
        file[:-200] + b"\xff\xd9",
        file[:-200],
        file[: middle - 99] + file[middle + 400 :],
    ]
    codec = codec_for(model, task="classification")
    answers = run(codec, lambda x: np.zeros((len(x), 2)), *({"image": f} for f in [*damaged, file, file + b"trailer"]))
    assert [getattr(answer, "code", "ok") for answer in answers] == ["invalid_input"] * 4 + ["ok"] * 2


def test_a_file_that_ends_properly_with_fewer_rows_than_it_declares_is_refused():
    for file in (png(16, 32, [b"\x80" * 16] * 31), grey_tiff(128, 8, {257: 32})):
        assert fed(pixels_codec(), {"image": file}).code == "invalid_input"
    assert fed(pixels_codec(), {"image": png(16, 32, [bytes(16)] * 32)}).max() == 0


def test_a_jpeg_of_endless_scans_is_refused():
    file = saved(photograph(size=(64, 48)), "JPEG", progressive=True)
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    assert "scans" in fed(pixels_codec(), {"image": file[:-2] + last_scan * 1000 + file[-2:]}).message


def test_stray_bytes_and_damaged_metadata_are_harmless():
    file = saved(photograph(size=(64, 48)), "JPEG")
    bad_exif = file[:2] + b"\xff\xe1\x00\x10Exif\0\0nonsense" + file[2:]
    for variant in (with_stray_bytes(file), with_bad_scan_header(file), bad_exif):
        assert difference(fed(pixels_codec(), {"image": variant}), upright(file)) < 0.1


@pytest.mark.parametrize("side", [12_000, 60_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header(side):
    file = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    huge = file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]
    assert fed(pixels_codec(), {"image": huge}).code == "too_large"
    assert fed(pixels_codec(limits=Limits(pixels=99)), blank(10, 10)).code == "too_large"


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(1, 1), (60_000, 1), (2, 40_000)])
def test_extreme_shapes(resize, format, size):
    pixels = fed(pixels_codec(resize=resize), {"image": saved(Image.new("L", size, 200), format)})
    assert pixels.shape == (48, 64, 3)
    assert pixels.max() == 200


@pytest.mark.parametrize(
    ("input", "cause"),
    [
        ({}, "exactly one"),
        ({"image": b"x", "ref": "sha256:0"}, "exactly one"),
        ({"image": b""}, "no JPEG"),
        ({"image": b"<html>"}, "<html>"),
        ({"image": 5}, "bytes of a file"),
        ({"image": "https://example.com/cat.jpg"}, "image_url"),
        ({"image": "photos/cat.jpg"}, "not its name"),
        ({"image_url": "file:///cat.jpg"}, "http://"),
        ({"ref": "http://example.com/"}, "sha256:"),
        ({"imgae": b"x"}, "'image'"),
        ({"image": saved(Image.new("F", (2, 2)), "TIFF")}, "8 or 16 bits"),
        ({"image": grey_tiff(200, 8, {339: 2})}, "signed"),
    ],
)
def test_bad_input_names_its_cause(input, cause):
    failure = fed(pixels_codec(), input)
    assert failure.code == "invalid_input"
    assert cause in failure.message


@pytest.mark.parametrize("input", [{"ref": "sha256:00"}, {"image_url": "https://example.com/cat.png"}])
def test_a_request_waits_for_content_that_it_refers_to(input):
    request, image, (address,) = encoded(input), photograph(size=(64, 48)), input.values()
    assert list(pixels_codec().encode_batch(batch_of([request]), np.empty)) == [Lack(0, address)]
    request.content = Content({address: saved(image)})
    assert difference(fed(pixels_codec(), request), image) == 0


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64", "UINT8"])
@pytest.mark.parametrize("dims", ["3 48 64", "48 64 3", "1 48 64", "48 64 1"])
@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_layout_and_datatype_come_from_the_model(datatype, dims, channels):
    image, is_grey = photograph(size=(64, 48)), "1" in dims.split()
    table = {"resize": "stretch", "channels": "rgb" if is_grey else channels} | (
        {} if datatype == "UINT8" else IMAGENET
    )
    tensor = fed(
        codec_for(f"x {datatype} {dims} -> y FP32 2", task="classification", image=table), {"image": saved(image)}
    )
    expected = np.atleast_3d(image.convert("L") if is_grey else image).astype(float)
    if datatype != "UINT8":
        expected = (expected / 255 - IMAGENET["mean"][: expected.shape[2]]) / IMAGENET["std"][: expected.shape[2]]
    expected = expected[..., :: -1 if channels == "bgr" else 1]
    assert tensor.dtype == DTYPES[datatype]
    tolerance = (1 if datatype == "UINT8" else 0.03) if is_grey else 0.01 if "16" in datatype else 1e-6
    channels_last = tensor if dims.startswith("48") else tensor.transpose(1, 2, 0)
    np.testing.assert_allclose(channels_last.astype(float), expected, rtol=0, atol=tolerance)


def test_letterbox_pads_evenly_or_at_the_end():
    white = {"image": saved(Image.new("L", (128, 32), 255), "JPEG")}
    assert fed(pixels_codec(resize="letterbox"), white)[:, 0, 0].tolist() == [114] * 16 + [255] * 16 + [114] * 16
    assert (
        fed(pixels_codec(resize="letterbox", align="start", fill=0), white)[:, 0, 0].tolist() == [255] * 16 + [0] * 32
    )


@pytest.mark.parametrize("datatype", ["FP16", "FP32"])
@pytest.mark.parametrize("dims", ["3 48 64", "48 64 3", "1 48 64", "48 64 1"])
@pytest.mark.parametrize("size", [(1, 48), (30, 48), (64, 1), (64, 20)])
def test_padding_is_normalised_like_the_picture(datatype, dims, size):
    table = {"resize": "letterbox", "mean": [0.5] * 3, "std": [0.5] * 3}
    codec = codec_for(f"x {datatype} {dims} -> y FP32 2", task="classification", image=table)
    expected = np.asarray(ImageOps.pad(Image.new("L", size, 200), (64, 48), color=114, centering=(0.499, 0.499)))
    tensor = fed(codec, {"image": saved(Image.new("L", size, 200))})
    for plane in tensor.transpose(2, 0, 1) if dims.startswith("48") else tensor:
        np.testing.assert_allclose(plane, expected / 127.5 - 1, atol=1e-3)


def test_fit_keeps_proportions_within_the_engines_profile():
    model = signature("x FP32 3 32 -1 -> y FP32 2", profiles=({"x": Bounds((3, 32, 40), (3, 32, 200))},))
    codec = codec_for(model, task="classification", image={"resize": "fit"})
    assert [fed(codec, blank(width, 64)).shape for width in (20, 200, 900)] == [(3, 32, 40), (3, 32, 100), (3, 32, 200)]


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ("x UINT8 1 3 8 8 -> y FP32 1 2", (1, 3, 8, 8)),
        ("x UINT8 1 3 8 8 -> y FP32 2", (1, 3, 8, 8)),
        ("x UINT8 8 8 3 -> y FP32 2", (8, 8, 3)),
    ],
)
def test_models_without_batching(model, shape):
    model = signature(model, max_batch=0)

    def network(x):
        assert x.shape == shape
        return np.float32([0, 1]).reshape(model.outputs[0].dims)

    answers = run(codec_for(model, task="classification"), network, blank(5, 5), blank(9, 9))
    assert [answer["category"] for answer in answers] == ["1", "1"]


def test_an_ensemble_gets_plain_jpeg_untouched_and_the_rest_upright_and_lossless():
    codec, image = codec_for("x BYTES 1 -> y FP32 2", task="classification"), photograph(size=(40, 20))
    assert fed(codec, {"image": saved(image, "JPEG")})[0] == saved(image, "JPEG")
    for file in (saved(image, "JPEG", 6), saved(image.convert("CMYK"), "JPEG"), saved(image, "GIF")):
        sent = Image.open(io.BytesIO(fed(codec, {"image": file})[0]))
        assert (sent.mode, dict(sent.getexif())) == ("RGB", {})
        assert difference(np.asarray(sent), upright(file)) == 0


FLOATS, PIXELS, FILES = "x FP32 3 32 32", "x UINT8 32 32 3", "x BYTES 1"


@pytest.mark.parametrize(
    ("input", "table", "key"),
    [
        *[(FLOATS, {"resize": "stretch", key: 9}, key) for key in ("shortest_edge", "longest_edge", "fill")],
        (FLOATS, {"resize": "stretch", "align": "start"}, "align"),
        (FLOATS, {"resize": "letterbox", "shortest_edge": 9}, "shortest_edge"),
        (FLOATS, {"resize": "crop", "longest_edge": 9}, "longest_edge"),
        (FLOATS, {"resize": "crop", "fill": 0}, "fill"),
        (FLOATS, {"resize": "crop", "shortest_edge": 40, "fill": 0}, "fill"),
        ("x FP32 3 -1 -1", {"resize": "fit", "shortest_edge": 40, "align": "start"}, "align"),
        (FLOATS, {"resize": "crop", "fast": True, "exact": True}, "fast"),
        (FLOATS, {"resize": "crop", "file": "jpeg"}, "file"),
        ("x FP32 1 32 32", {"resize": "crop", "channels": "bgr"}, "channels"),
        (PIXELS, {"scale": 0.5}, "scale"),
        (PIXELS, {"fill": 0}, "fill"),
        (FILES, {"mean": [0.5] * 3}, "mean"),
        (FILES, {"width": 9}, "width"),
        (FILES, {"fast": True}, "fast"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(input, table, key):
    with pytest.raises(SetupError, match=f"^image: .*`{key}`"):
        codec_for(f"{input} -> y FP32 2", task="classification", image=table)


def preprocessed_by(folder, settings, input="x FP32 3 -1 -1"):
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return codec_for(f"{input} -> y FP32 2", task="classification", image=str(folder))


@pytest.mark.parametrize(
    ("name", "settings", "resized", "cropped"),
    [
        ("ViT", {"size": 32, "resample": 2}, (32, 32), (32, 32)),
        ("Siglip", {"size": {"height": 20, "width": 30}, "resample": 3}, (30, 20), (30, 20)),
        ("Beit", {"size": 32, "do_center_crop": True, "crop_size": 32, "resample": 2}, (32, 32), (32, 32)),
        ("ConvNext", {"size": 28, "resample": 3}, (48, 32), (28, 28)),
        ("Levit", {"size": 28, "crop_size": 28, "resample": 3}, (48, 32), (28, 28)),
        ("PoolFormer", {"size": 36, "crop_size": 36, "resample": 3}, (60, 40), (36, 36)),
        ("CLIP", {"size": {"shortest_edge": 40}, "crop_size": 32, "resample": 1}, (60, 40), (32, 32)),
        ("Detr", {"size": {"shortest_edge": 80, "longest_edge": 91}, "resample": 2}, (91, 61), (91, 61)),
    ],
)
def test_a_preprocessor_config_stands_in_for_the_table(tmp_path, name, settings, resized, cropped):
    values = {"feature_extractor_type": f"{name}FeatureExtractor", "image_mean": [0.5, 0.4, 0.3], "image_std": 0.5}
    image = photograph(size=(150, 100))
    left, top = (resized[0] - cropped[0]) // 2, (resized[1] - cropped[1]) // 2
    reference = image.resize(resized, settings["resample"]).crop((left, top, left + cropped[0], top + cropped[1]))
    tensor = fed(preprocessed_by(tmp_path, settings | values), {"image": saved(image)})
    expected = (np.asarray(reference) / 255 - values["image_mean"]) / 0.5
    np.testing.assert_allclose(tensor.transpose(1, 2, 0), expected, atol=0.009)


@pytest.mark.parametrize(
    ("name", "colour"), [("MobileViT", [0, 0.2, 1]), ("EfficientNet", [2, -1.2, -2]), ("RTDetr", [1, 0.2, 0])]
)
def test_what_a_preprocessor_config_leaves_out_is_its_classs_default(tmp_path, name, colour):
    codec = preprocessed_by(
        tmp_path, {"image_processor_type": f"{name}ImageProcessor", "size": {"MobileViT": 288}.get(name, [8, 8])}
    )
    tensor = fed(codec, {"image": saved(Image.new("RGB", (9, 9), (255, 51, 0)))})
    assert tensor[:, 0, 0] == pytest.approx(colour, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("DPT", {"keep_aspect_ratio": True}, "keep_aspect_ratio"),
        ("DeiT", {"size": 256, "crop_size": 224}, "crops"),
        ("Yolos", {"size": 512}, "rounds"),
        ("Mask2Former", {"size": 512}, "rounds"),
        ("EfficientNet", {"resample": 0}, "resample"),
        ("ViT", {"size": "large"}, "size"),
        ("Donut", {"size": 512}, "class"),
    ],
)
def test_a_preprocessor_that_cannot_be_followed_is_refused_by_name(tmp_path, name, settings, reason):
    with pytest.raises(SetupError, match=rf"^image: .*{name}ImageProcessor.*{reason}.*as a table"):
        preprocessed_by(tmp_path, settings | {"image_processor_type": f"{name}ImageProcessor"})


def test_a_preprocessor_config_without_a_class_takes_that_of_its_model(tmp_path):
    with pytest.raises(SetupError, match="image_processor_type"):
        preprocessed_by(tmp_path, {"size": 8})
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    assert fed(preprocessed_by(tmp_path, {"size": 8}), blank(30, 20)).tolist() == np.full((3, 8, 8), -1).tolist()


def test_large_decodings_take_turns():
    room, inside, peaks = Room(100), [], []

    def decode(size):
        for _ in range(20):
            with room.taken(size):
                inside.append(size)
                threading.Event().wait(0.0002)
                peaks.append(list(inside))
                inside.remove(size)

    threads = [threading.Thread(target=decode, args=[size]) for size in (30, 40, 60, 100)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(peaks) == 80
    assert all(sum(sizes) <= 100 for sizes in peaks)
