"""How a model wants its images resized and normalized, from a Hugging Face or timm configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL.Image import Resampling

from ortcheck.errors import UsageError
from ortcheck.inputs.companions import Companions

Size = tuple[int, int]
"""Height and width."""

_HUGGING_FACE, _TIMM = "preprocessor_config.json", "config.json"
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
    size, crop = config.get("size", 224), config.get("crop_size")
    crops = bool(crop) and config.get("do_center_crop", True)
    found = replace(default, crop=_size(crop) if crop and crops else None)

    # A bare number is the shorter edge where a crop or a longest edge follows, and else both edges.
    is_edge = isinstance(size, int) and (crops or "crop_pct" in config or "max_size" in config)
    edge = size if is_edge else None if isinstance(size, int | list) else size.get("shortest_edge")
    if not config.get("do_resize", True):
        found = replace(found, resize=None)
    elif edge and config.get("crop_pct") and not crops:
        is_warped = edge >= _CONVNEXT_WARPS_FROM
        found = replace(found, resize=(edge, edge) if is_warped else int(edge / config["crop_pct"]), crop=(edge, edge))
    elif edge:
        longest = size.get("longest_edge") if isinstance(size, dict) else config.get("max_size")
        found = replace(found, resize=int(edge), longest_edge=longest)
    else:
        found = replace(found, resize=_size(size))

    normalizes = config.get("do_normalize", "image_mean" in config)
    return replace(
        found,
        resampling=Resampling(config.get("resample", default.resampling)),
        scale=float(config.get("rescale_factor", default.scale)) if config.get("do_rescale", True) else 1,
        mean=_numbers(config.get("image_mean", default.mean) if normalizes else 0),
        std=_numbers(config.get("image_std", default.std) if normalizes else 1),
        is_bgr=bool(config.get("do_flip_channel_order")),
    )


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
