"""Reads how a model's images must be resized and normalized, from a Hugging Face or timm configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL.Image import Resampling

from ortcheck.errors import UsageError
from ortcheck.inputs.given.companions import Companions

Size = tuple[int, int]
"""An image size as height and width."""

_HUGGING_FACE, _TIMM = "preprocessor_config.json", "config.json"
# Hugging Face settings that are not implemented here. The report names any that are set.
_UNSUPPORTED_SETTINGS = (
    "do_thumbnail",
    "do_align_long_axis",
    "include_top",
    "keep_aspect_ratio",
    "pad_size",
    "rescale_offset",
)
# Hugging Face image processors with extra steps that their configuration files do not describe.
_PROCESSORS_WITH_EXTRA_STEPS = ("GLPN", "Levit", "Owlv2", "Swin2SR", "Yolos")
_CONVNEXT_WARPS_FROM = 384  # pixels; Hugging Face's ConvNeXt processor does not crop at this size and above


@dataclass(frozen=True)
class Preprocessing:
    """The steps that turn an image into a model input. The defaults are the standard ImageNet steps."""

    resize: Size | int | None = 256
    """An exact size, the length of the shorter edge, or None for no resizing."""
    longest_edge: int | None = None
    crop: Size | None = (224, 224)
    resampling: Resampling = Resampling.BILINEAR
    scale: float = 1 / 255
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)
    is_bgr: bool = False
    multiple_of: int = 1
    """The number that each edge is rounded up to a multiple of, unless `resize` is an exact size."""
    not_followed: Sequence[str] = ()
    """The settings of the configuration file that ortcheck does not implement."""
    source: str | None = None
    """The path of the configuration file, or None if the defaults are used."""

    def for_size(self, size: Size) -> "Preprocessing":
        """Adapt the steps to produce images of exactly `size`, for a model with a fixed height and width."""
        if self.crop == size and isinstance(self.resize, int):
            return self
        if self.crop and isinstance(self.resize, int):  # keep the ratio of the crop to the resized image
            return replace(self, resize=round(self.resize * max(size) / max(self.crop)), crop=size)
        if self.crop == size:
            return self
        return replace(self, resize=size, crop=None)


def find(companions: Companions) -> Preprocessing:
    """Read the preprocessing from the configuration file next to the model, or return the ImageNet defaults."""
    name = _HUGGING_FACE
    try:
        if config := companions.read(name):
            return replace(_of_hugging_face(config), source=str(companions.find(name)))
        name = _TIMM
        if config := companions.read(name).get("pretrained_cfg", {}):
            return replace(_of_timm(config), source=str(companions.find(name)))
    except UsageError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UsageError(
            f"{companions.find(name)} has a setting that ortcheck cannot use ({error!r}); give arrays."
        ) from None
    return Preprocessing()


def _of_hugging_face(config: Mapping[str, Any]) -> Preprocessing:
    """Build the preprocessing from the contents of a Hugging Face `preprocessor_config.json`."""
    default = Preprocessing()
    kind = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    unknown = [key for key in _UNSUPPORTED_SETTINGS if config.get(key)]
    if kind.startswith(_PROCESSORS_WITH_EXTRA_STEPS):
        unknown.append(f"the steps specific to {kind}")
    normalizes = config.get("do_normalize", False)
    return replace(
        _resizing(config),
        multiple_of=int(config.get("ensure_multiple_of") or config.get("size_divisor") or 1),
        resampling=Resampling(config.get("resample", default.resampling)),
        scale=float(config.get("rescale_factor", default.scale)) if config.get("do_rescale", True) else 1,
        mean=_numbers(config.get("image_mean", default.mean) if normalizes else 0),
        std=_numbers(config.get("image_std", default.std) if normalizes else 1),
        is_bgr=bool(config.get("do_flip_channel_order")),
        not_followed=unknown,
    )


def _resizing(config: Mapping[str, Any]) -> Preprocessing:
    """Build the resize and crop steps from a Hugging Face configuration, leaving the other steps at their defaults."""
    size = config.get("size")
    crop_fraction = config.get("crop_pct")
    crop = None
    if config.get("crop_size") and config.get("do_center_crop", True):
        crop = _size(config["crop_size"])
    if size is None or not config.get("do_resize", True):
        return Preprocessing(resize=None, crop=crop)

    edges = size if isinstance(size, dict) else {}
    # A single number means the shorter edge if a crop or a maximum size is also set, and otherwise both edges.
    if isinstance(size, int) and (crop or crop_fraction or "max_size" in config):
        edges = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    longest = edges.get("longest_edge")
    edge = edges.get("shortest_edge") or longest
    if not edge:
        return Preprocessing(resize=min(_size(size)) if config.get("keep_aspect_ratio") else _size(size), crop=crop)
    if crop_fraction and not crop and edge >= _CONVNEXT_WARPS_FROM:
        return Preprocessing(resize=(edge, edge), crop=None)
    if crop_fraction:
        return Preprocessing(resize=int(edge / crop_fraction), crop=crop or (edge, edge))
    return Preprocessing(resize=int(edge), longest_edge=longest, crop=crop)


def _of_timm(config: Mapping[str, Any]) -> Preprocessing:
    """Build the preprocessing from the `pretrained_cfg` section of a timm `config.json`."""
    default = Preprocessing()
    height, width = _size(config["input_size"][1:])
    crop_fraction = config.get("crop_pct") or 0.875  # timm's default, 224 / 256
    scaled = int(height / crop_fraction), int(width / crop_fraction)
    return Preprocessing(
        resize=scaled if config.get("crop_mode") == "squash" else max(scaled),
        crop=(height, width),
        resampling=Resampling[config.get("interpolation", "bilinear").upper()],
        mean=_numbers(config.get("mean", default.mean)),
        std=_numbers(config.get("std", default.std)),
    )


def _size(value: Any) -> Size:
    """Convert a configured size (a number, a pair or a dict) to height and width."""
    if isinstance(value, dict):
        return int(value["height"]), int(value["width"])
    height, width = (value, value) if isinstance(value, int) else value
    return int(height), int(width)


def _numbers(value: Any) -> list[float]:
    return [float(number) for number in (value if isinstance(value, list | tuple) else [value])]
