"""Small stand-ins for published models whose exports fail, each with the code that causes the failure.

`python samples/torch_models.py FOLDER` exports them all. The weights are random. `filterbank` and `decoder` need
the asteroid-filterbanks package.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from ortcheck import Report
from ortcheck.torch import export


class ChannelsFirstNorm(nn.Module):
    """Layer normalization over axis 1, spelled out, which optimizers mistake for the usual kind."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(1 + 0.1 * torch.randn(width, 1, 1))
        self.shift = nn.Parameter(0.1 * torch.randn(width, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(1, keepdim=True)
        return self.scale * (centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 1e-6)) + self.shift


class ConvNextBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.expand = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU())
        self.gain = nn.Parameter(0.5 * torch.randn(4 * width))
        self.shrink = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        wide = self.expand(self.spatial(x).permute(0, 2, 3, 1))
        energy = torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True)  # global response normalization
        wide = wide + self.gain * wide * energy / (energy.mean(-1, keepdim=True) + 1e-6)
        return x + self.shrink(wide).permute(0, 3, 1, 2)


class ConvNextV2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), ChannelsFirstNorm(8), ConvNextBlock(8))
        self.stage = nn.Sequential(ChannelsFirstNorm(8), nn.Conv2d(8, 16, 2, stride=2), ConvNextBlock(16))
        self.head = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 10))

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.stage(self.stem(image)).mean((2, 3)))


def filterbank_encoder() -> nn.Module:
    """The real thing: its helpers are scripted during a trace, and one becomes an If whose branches differ in rank."""
    from asteroid_filterbanks import Encoder
    from asteroid_filterbanks.torch_stft_fb import TorchSTFTFB

    return Encoder(TorchSTFTFB(n_filters=512, kernel_size=512, stride=256, center=True, window=torch.hann_window(512)))


def filterbank_decoder() -> nn.Module:
    """The real thing too: it folds to a dynamic length, and a scripted helper writes through a mask."""
    from asteroid_filterbanks import Decoder
    from asteroid_filterbanks.torch_stft_fb import TorchSTFTFB

    return Decoder(TorchSTFTFB(n_filters=512, kernel_size=512, stride=256, center=True, window=torch.hann_window(512)))


class MelEmbedder(nn.Module):
    """As in ReDimNet: a complex STFT with a short window, reshaped while still complex, then a mel projection."""

    def __init__(self, bands: int = 24) -> None:
        super().__init__()
        self.register_buffer("window", torch.hamming_window(400))
        corners = 700 * (torch.logspace(0, 1.094, bands + 2) - 1) * 256 / 8000  # mel-spaced up to 8 kHz, in bins
        below, peak, above = corners.unfold(0, 3, 1).T
        bins = torch.arange(257)[:, None]
        self.register_buffer("mel", torch.minimum((bins - below) / (peak - below), (above - bins) / (above - peak)))
        self.mel.clamp_(min=0)
        self.network = nn.Sequential(nn.Conv1d(bands, 16, 5, padding=2), nn.BatchNorm1d(16), nn.GELU())
        self.head = nn.Linear(32, 8)

    def forward(self, audio: Tensor) -> Tensor:
        flat = audio.reshape(-1, audio.shape[-1])
        spectrum = torch.stft(flat, 512, 160, 400, self.window, return_complex=True)
        power = spectrum.reshape(audio.shape[:-1] + spectrum.shape[-2:]).abs().pow(2)
        levels = torch.log(power.transpose(-1, -2) @ self.mel + 1e-6).transpose(-1, -2)
        frames = self.network(levels - levels.mean(-1, keepdim=True))
        return self.head(torch.cat([frames.mean(-1), frames.std(-1)], 1))


class BandSplitSeparator(nn.Module):
    """As in BSRNN: bands of a complex STFT, LSTMs along time and across bands, a complex mask, an inverse STFT."""

    def __init__(self, widths: tuple[int, ...] = (17, 48, 192), features: int = 8) -> None:
        super().__init__()
        self.widths = widths
        self.encoders = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(1, 2 * width), nn.Conv1d(2 * width, features, 1)) for width in widths
        )
        self.along_time = nn.LSTM(features, features // 2, batch_first=True, bidirectional=True)
        self.across_bands = nn.LSTM(features, features // 2, batch_first=True, bidirectional=True)
        self.masks = nn.ModuleList(nn.Conv1d(features, 2 * width, 1) for width in widths)

    def forward(self, audio: Tensor) -> Tensor:
        window = torch.hann_window(512)
        spectrum = torch.stft(audio, 512, 128, window=window, return_complex=True)
        bands = [spectrum[:, sum(self.widths[:k]) : sum(self.widths[: k + 1])] for k in range(len(self.widths))]
        encoded = [encode(torch.cat([z.real, z.imag], 1)) for encode, z in zip(self.encoders, bands, strict=True)]
        state = torch.stack(encoded, 1).transpose(2, 3)  # batch, band, frame, feature
        for lstm in (self.along_time, self.across_bands):
            state = (state + lstm(state.flatten(0, 1))[0].reshape(state.shape)).transpose(1, 2)
        masks = [torch.complex(*mask(state[:, k].transpose(1, 2)).chunk(2, 1)) for k, mask in enumerate(self.masks)]
        masked = torch.cat([band * mask for band, mask in zip(bands, masks, strict=True)], 1)
        return torch.istft(masked.view(audio.shape[0], 257, -1), 512, 128, window=window, length=audio.shape[1])


class SegmentPooler(nn.Module):
    """As in CAM++: each frame is gated by the mean of its segment, and the last segment is usually short."""

    def __init__(self) -> None:
        super().__init__()
        self.frames = nn.Sequential(nn.Conv1d(20, 16, 3, padding=1), nn.ReLU())
        self.gate = nn.Sequential(nn.Conv1d(16, 16, 1), nn.Sigmoid())
        self.head = nn.Linear(32, 8)

    def forward(self, features: Tensor) -> Tensor:
        x = self.frames(features.transpose(1, 2))
        means = functional.avg_pool1d(x, 100, 100, ceil_mode=True)
        context = means[..., None].expand(-1, -1, -1, 100).flatten(2)[..., : x.shape[2]]
        gated = x * self.gate(context + x.mean(2, keepdim=True))
        return self.head(torch.cat([gated.mean(2), gated.std(2)], 1))


@dataclass(frozen=True)
class StandIn:
    build: Callable[[], nn.Module]
    shapes: list[tuple[int, ...]]
    """The example's, then others that it should handle."""
    axes: dict[int, str]

    def module(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build().eval()

    def export(self, module: nn.Module, path: Path, **options: object) -> Report:
        example = torch.randn(self.shapes[0])
        return export(module, example, path, input_names=["x"], dynamic_axes={"x": self.axes}, **options)


_AUDIO = [(1, 8000), (3, 5003), (2, 16001)]
STAND_INS = {
    "convnext": StandIn(
        ConvNextV2, [(1, 3, 32, 32), (3, 3, 40, 57), (2, 3, 64, 24)], {0: "batch", 2: "height", 3: "width"}
    ),
    "filterbank": StandIn(filterbank_encoder, [(1, 2, 11111), (3, 2, 5003), (2, 2, 16001)], {0: "batch", 2: "length"}),
    "decoder": StandIn(filterbank_decoder, [(1, 514, 44), (3, 514, 19), (2, 514, 63)], {0: "batch", 2: "frames"}),
    "mel": StandIn(MelEmbedder, _AUDIO, {0: "batch", 1: "length"}),
    "band_split": StandIn(BandSplitSeparator, _AUDIO, {0: "batch", 1: "length"}),
    "segment_pooling": StandIn(SegmentPooler, [(1, 200, 20), (3, 202, 20), (2, 345, 20)], {0: "batch", 1: "length"}),
}

if __name__ == "__main__":
    for name, stand_in in STAND_INS.items():
        result = stand_in.export(stand_in.module(), Path(sys.argv[1]) / f"{name}.onnx").results[0]
        print(f"{result.model}: {result.verdict}", *result.notes, sep="\n  ")
