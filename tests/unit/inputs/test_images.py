"""Samples from photos."""

import json
from pathlib import Path

import numpy as np
import pytest
from models import text, write
from PIL import Image

from ortcheck.errors import UsageError
from ortcheck.graph.load import load
from ortcheck.inputs import given

ORANGE = (255, 128, 0)
IMAGENET = (np.array(ORANGE) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)


def read(ort, declared="float[N,3,H,W]", inputs="photos"):
    path = write(text(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}"), "hub/onnx/model.onnx")
    return given.read(load(path, ort.folder), [Path(inputs)], [], [path])


def photo(name="a.png", size=(60, 40), image=None, **options):
    Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", size, ORANGE)).save(Path("photos", name), **options)


def configure(name, **settings):
    Path("hub").mkdir(exist_ok=True)
    Path("hub", name).write_text(json.dumps(settings))


def test_without_a_configuration_they_are_prepared_as_for_imagenet(ort):
    photo("b/10.PNG")
    photo("b/9.bmp")
    Path("photos/labels.csv").write_text("9.bmp,cat")
    found = read(ort)
    assert [sample.name for sample in found.samples] == ["b/9.bmp", "b/10.PNG"]
    x = found.samples[0].values["x"]
    assert (x.shape, x.dtype) == ((1, 3, 224, 224), np.float32)
    np.testing.assert_allclose(x[0, :, 5, 5], IMAGENET, rtol=1e-6)
    assert "as for ImageNet" in found.notes[0]


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        ("float[2,3,16,24]", (2, 3, 16, 24)),
        ("float[N,16,24,3]", (1, 16, 24, 3)),
        ("float16[N,1,28,28]", (1, 1, 28, 28)),
        ("float[3,32,32]", (3, 32, 32)),
    ],
)
def test_the_layout_the_size_and_the_channels_come_from_the_model(ort, declared, shape):
    photo()
    assert read(ort, declared).samples[0].values["x"].shape == shape


def test_a_model_that_takes_bytes_gets_the_pixels(ort):
    photo()
    assert read(ort, "uint8[1,8,8,3]").samples[0].values["x"][0, 0, 0].tolist() == list(ORANGE)


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"size": {"height": 20, "width": 30}}, (20, 30)),
        ({"size": {"shortest_edge": 20}}, (20, 30)),
        ({"size": {"shortest_edge": 20, "longest_edge": 24}}, (16, 24)),
        ({"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}, (16, 16)),
        ({"size": 14, "crop_pct": 0.875}, (14, 14)),
        ({"do_resize": False}, (40, 60)),
    ],
)
def test_a_hugging_face_configuration_one_folder_up(ort, settings, size):
    photo()
    configure("preprocessor_config.json", do_normalize=True, image_mean=[0.5] * 3, image_std=[0.5] * 3, **settings)
    found = read(ort)
    x = found.samples[0].values["x"]
    assert x.shape[2:] == size and "according to" in found.notes[0] and "preprocessor_config.json" in found.notes[0]
    np.testing.assert_allclose(x[0, :, 0, 0], np.array(ORANGE) / 127.5 - 1, rtol=1e-5)


def test_a_timm_configuration_crops_the_centre(ort):
    framed = Image.new("RGB", (40, 40))
    framed.paste(ORANGE, (10, 10, 30, 30))
    photo(image=framed)
    steps = {"input_size": [3, 20, 20], "crop_pct": 0.5, "mean": [0] * 3, "std": [1] * 3, "interpolation": "bicubic"}
    configure("config.json", pretrained_cfg=steps)
    x = read(ort).samples[0].values["x"]
    np.testing.assert_allclose(x, np.broadcast_to(np.reshape(ORANGE, (3, 1, 1)) / 255, (1, 3, 20, 20)), rtol=1e-6)


def test_a_photo_is_turned_as_the_camera_says(ort):
    orientation = Image.Exif()
    orientation[0x0112] = 6
    photo("upright.jpg", exif=orientation)
    configure("preprocessor_config.json", do_resize=False)
    assert read(ort).samples[0].values["x"].shape[2:] == (60, 40)


def test_sixteen_bits_are_scaled_and_not_clipped(ort):
    photo(image=Image.fromarray(np.full((8, 8), 0x4000, np.uint16)))
    assert read(ort, "uint8[1,1,8,8]").samples[0].values["x"].max() == 0x40


@pytest.mark.parametrize("name", ["cut.jpg", "phone.heic"])
def test_an_image_that_cannot_be_read_is_named(ort, name):
    photo("whole.jpg")
    Path("photos", name).write_bytes(Path("photos/whole.jpg").read_bytes()[:200] if name == "cut.jpg" else b"ftyp")
    with pytest.raises(UsageError, match=f"{name} cannot be read as an image"):
        read(ort)


def test_a_model_that_takes_no_image_refuses_them(ort):
    photo()
    with pytest.raises(UsageError, match="does not take one image"):
        read(ort, "float[N,10]")


def test_an_array_with_its_channels_last_is_told_to_transpose(ort):
    np.save("x.npy", np.zeros((1, 8, 6, 3), "f4"))
    with pytest.raises(UsageError, match=r"numpy.transpose\(array, \(0, 3, 1, 2\)\)"):
        read(ort, "float[N,3,8,6]", "x.npy")


def test_a_setting_that_is_not_followed_is_named_and_rules_out_expected_outputs(ort):
    photo()
    configure("preprocessor_config.json", size=32, do_thumbnail=True)
    assert "but without do_thumbnail" in read(ort).notes[0]
    path = Path("hub/onnx/model.onnx")
    with pytest.raises(UsageError, match="--expected needs the exact inputs"):
        given.read(load(path, ort.folder), [Path("photos")], [Path("y.npy")], [path])
