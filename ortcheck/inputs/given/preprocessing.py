"""How a model wants its images resized and normalized, from a Hugging Face or timm configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL.Image import Resampling

from ortcheck.errors import UsageError
from ortcheck.inputs.given.companions import Companions

Size = tuple[int, int]
"""Height and width."""

_HUGGING_FACE, _TIMM = "preprocessor_config.json", "config.json"
_NOT_FOLLOWED = ("do_thumbnail", "do_align_long_axis", "include_top", "keep_aspect_ratio", "pad_size", "rescale_offset")
_WITH_STEPS_OF_THEIR_OWN = ("GLPN", "Levit", "Owlv2", "Swin2SR", "Yolos")  # which their configurations do not show
_CONVNEXT_WARPS_FROM = 384  # pixels; Hugging Face's ConvNeXt processor does not crop at this size and above


@dataclass(frozen=True)
class Preprocessing:
    """The defaults are ImageNet's."""

    resize: Size | int | None = 256
    """An exact size, or the length of the shorter edge."""
    longest_edge: int | None = None
    crop: Size | None = (224, 224)
    resampling: Resampling = Resampling.BILINEAR
    scale: float = 1 / 255
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)
    is_bgr: bool = False
    multiple_of: int = 1
    """Where the size follows the image's, each edge is rounded to a multiple of this."""
    not_followed: Sequence[str] = ()
    """The settings that ortcheck does not know."""
    source: str | None = None
    """The file that it was read from."""

    def for_size(self, size: Size) -> "Preprocessing":
        """Return the same steps for a model that fixes its height and width."""
        if self.crop == size and isinstance(self.resize, int):
            return self
        if self.crop and isinstance(self.resize, int):  # the crop keeps its share of the image
            return replace(self, resize=round(self.resize * max(size) / max(self.crop)), crop=size)
        if self.crop == size:
            return self
        return replace(self, resize=size, crop=None)


def find(companions: Companions) -> Preprocessing:
    """Read the configuration beside the model. Without one, return ImageNet's."""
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
    default = Preprocessing()
    kind = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    unknown = [key for key in _NOT_FOLLOWED if config.get(key)]
    if kind.startswith(_WITH_STEPS_OF_THEIR_OWN):
        unknown.append(f"the own steps of {kind}")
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
    size, share = config.get("size"), config.get("crop_pct")
    crop = _size(config["crop_size"]) if config.get("crop_size") and config.get("do_center_crop", True) else None
    if size is None or not config.get("do_resize", True):
        return Preprocessing(resize=None, crop=crop)

    edges = size if isinstance(size, dict) else {}
    # A bare number is the shorter edge where a crop or a longest edge follows, and else both edges.
    if isinstance(size, int) and (crop or share or "max_size" in config):
        edges = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    edge, longest = edges.get("shortest_edge") or edges.get("longest_edge"), edges.get("longest_edge")
    if not edge:
        return Preprocessing(resize=min(_size(size)) if config.get("keep_aspect_ratio") else _size(size), crop=crop)
    if share and not crop and edge >= _CONVNEXT_WARPS_FROM:
        return Preprocessing(resize=(edge, edge), crop=None)
    if share:
        return Preprocessing(resize=int(edge / share), crop=crop or (edge, edge))
    return Preprocessing(resize=int(edge), longest_edge=longest, crop=crop)


def _of_timm(config: Mapping[str, Any]) -> Preprocessing:
    default = Preprocessing()
    height, width = _size(config["input_size"][1:])
    share = config.get("crop_pct") or 0.875
    scaled = int(height / share), int(width / share)
    return Preprocessing(
        resize=scaled if config.get("crop_mode") == "squash" else max(scaled),
        crop=(height, width),
        resampling=Resampling[config.get("interpolation", "bilinear").upper()],
        mean=_numbers(config.get("mean", default.mean)),
        std=_numbers(config.get("std", default.std)),
    )


def _size(value: Any) -> Size:
    if isinstance(value, dict):
        return int(value["height"]), int(value["width"])
    height, width = (value, value) if isinstance(value, int) else value
    return int(height), int(width)


def _numbers(value: Any) -> list[float]:
    return [float(number) for number in (value if isinstance(value, list | tuple) else [value])]
