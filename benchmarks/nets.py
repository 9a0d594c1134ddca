"""Small networks that torchvision and timm do not have."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _padded_conv(c_in: int, c_out: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.ReflectionPad2d(kernel // 2), nn.Conv2d(c_in, c_out, kernel, stride))


def _style_stage(c_in: int, c_out: int, kernel: int, stride: int = 1) -> nn.Module:
    norm = nn.InstanceNorm2d(c_out, affine=True)
    return nn.Sequential(_padded_conv(c_in, c_out, kernel, stride), norm, nn.ReLU())


def _conv_relu(c_in: int, c_out: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(c_in, c_out, 3, stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(c_out), nn.ReLU())


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def style_transfer() -> nn.Module:
    """Reflection pad, instance norm and upsampling."""
    return nn.Sequential(
        _style_stage(3, 16, 9),
        _style_stage(16, 32, 3, 2),
        _style_stage(32, 64, 3, 2),
        *[Residual(_style_stage(64, 64, 3), _style_stage(64, 64, 3)[:2]) for _ in range(3)],
        nn.Upsample(scale_factor=2),
        _style_stage(64, 32, 3),
        nn.Upsample(scale_factor=2),
        _style_stage(32, 16, 3),
        _padded_conv(16, 3, 9),
    )


def espcn() -> nn.Module:
    """Super-resolution by pixel shuffle."""
    return nn.Sequential(
        nn.Conv2d(3, 64, 5, padding=2),
        nn.Tanh(),
        nn.Conv2d(64, 32, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(32, 27, 3, padding=1),
        nn.PixelShuffle(3),
    )


def _doubling(c_in: int, c_out: int) -> nn.Module:
    conv = nn.ConvTranspose2d(c_in, c_out, 4, 2, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(c_out), nn.ReLU())


def pose_resnet() -> nn.Module:
    """Heat maps of 17 joints, from ResNet-18 and three transposed convolutions."""
    import torchvision

    trunk = list(torchvision.models.resnet18().children())[:-2]
    return nn.Sequential(
        *trunk, *(_doubling(c, 256) for c in (512, 256, 256)), nn.Conv2d(256, 17, 1)
    )


def generator() -> nn.Module:
    """DCGAN's."""
    stages = (_doubling(c, c // 2) for c in (512, 256, 128))
    first, last = nn.ConvTranspose2d(100, 512, 4), nn.ConvTranspose2d(64, 3, 4, 2, 1)
    return nn.Sequential(first, nn.ReLU(), *stages, last, nn.Tanh())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([_conv_relu(3, 16), _conv_relu(16, 32)])
        self.bottom = _conv_relu(32, 64)
        self.up = nn.ModuleList([nn.ConvTranspose2d(c, c // 2, 2, 2) for c in (64, 32)])
        self.merge = nn.ModuleList([_conv_relu(c, c // 2) for c in (64, 32)])
        self.head = nn.Conv2d(16, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class CoordConv(nn.Module):
    """Appends tiled coordinates and a tiled global context to the features."""

    def __init__(self, size: int = 64) -> None:
        super().__init__()
        self.stem, self.head = _conv_relu(3, 16), _conv_relu(34, 16)
        self.register_buffer("ramp", torch.linspace(-1, 1, size))

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        n, _, h, w = x.shape
        rows = self.ramp.view(1, 1, h, 1).tile(n, 1, 1, w)
        columns = self.ramp.view(1, 1, 1, w).tile(n, 1, h, 1)
        context = x.mean((2, 3), keepdim=True).tile(1, 1, h, w)
        return self.head(torch.cat([x, context, rows, columns], 1))


class CenterNetHead(nn.Module):
    """Reads box sizes at the peaks of a heat map."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(_conv_relu(3, 32, 2), _conv_relu(32, 32, 2))
        self.heat, self.size = nn.Conv2d(32, 1, 1), nn.Conv2d(32, 2, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.trunk(x)
        scores, peaks = self.heat(x).sigmoid().flatten(2).topk(4)
        return scores, self.size(x).flatten(2).gather(2, peaks.expand(-1, 2, -1))


class Pretrained(nn.Module):
    """A published transformer, without its head."""

    NAMES: ClassVar = {
        "minilm": "sentence-transformers/all-MiniLM-L6-v2",
        "whisper_encoder": "openai/whisper-tiny",
        "distilgpt2": "distilbert/distilgpt2",
    }

    def __init__(self, name: str) -> None:
        import transformers

        super().__init__()
        inner = transformers.AutoModel.from_pretrained(self.NAMES[name], dtype="float32")
        inner.config.use_cache = False
        self.inner = inner.encoder if name.endswith("encoder") else inner

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.inner(x)[0]


class Seeded(nn.Module):
    """The first layers of a text model of transformers, no wider than BERT's, without its head."""

    SIZES: ClassVar = {
        "num_hidden_layers": 3,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "head_dim": 64,
        "vocab_size": 10000,
    }

    def __init__(self, model_type: str) -> None:
        import transformers

        super().__init__()
        config = transformers.AutoConfig.for_model(model_type, use_cache=False, pad_token_id=0)
        for key, most in self.SIZES.items():
            if isinstance(size := getattr(config, key, None), int) and size > most:
                setattr(config, key, most)
        inner = transformers.AutoModel.from_config(config, dtype="float32")
        self.inner = inner.get_encoder() if config.is_encoder_decoder else inner

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.inner(x)[0]
