"""Small models written by hand, in the forms that people give them."""

import math
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

GIVEN = []


def give(build):
    """Writes a model's file whose function is this one, and returns its name as a source."""
    GIVEN[:] = [build]
    Path("model.py").write_text("from tests.importers.models import GIVEN\nbuild = GIVEN[0]")
    return "model.py:build"


class Does(nn.Module):
    """A function of this module and its inputs, with whatever parts it needs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class SpeltRms(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6))


def attend(q, k, v, fused, causal):
    if fused:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1) @ v


class Llama(nn.Module):
    """With every op spelt out, as the transformers library has them."""

    def __init__(self, width=32, heads=4, key_heads=2, units=48, blocks=2, vocabulary=50, fused=False):
        super().__init__()
        self.heads, self.key_heads, self.size, self.fused = heads, key_heads, width // heads, fused
        shapes = {"q": (width, width), "k": (width, key_heads * self.size), "v": (width, key_heads * self.size)}
        shapes |= {"o": (width, width), "gate": (width, units), "up": (width, units), "down": (units, width)}
        self.blocks = nn.ModuleList(
            nn.ModuleDict(
                {name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()}
                | {"first": SpeltRms(width), "second": SpeltRms(width)}
            )
            for _ in range(blocks)
        )
        self.embedding, self.norm, self.head = (
            nn.Embedding(vocabulary, width),
            SpeltRms(width),
            nn.Linear(width, vocabulary, bias=False),
        )

    def turned(self, x):
        angles = torch.arange(x.shape[2] * self.size, device=x.device).float().view(1, 1, -1, self.size)
        half = self.size // 2
        return x * angles.cos() + torch.cat([-x[..., half:], x[..., :half]], -1) * angles.sin()

    def repeated(self, x):
        return x[:, :, None].expand(-1, -1, self.heads // self.key_heads, -1, -1).flatten(1, 2)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            h = block.first(x)
            q, k, v = (block[name](h).view(*h.shape[:2], -1, self.size).transpose(1, 2) for name in "qkv")
            attended = attend(self.turned(q), self.repeated(self.turned(k)), self.repeated(v), self.fused, True)
            x = x + block.o(attended.transpose(1, 2).flatten(2))
            h = block.second(x)
            x = x + block.down(functional.silu(block.gate(h)) * block.up(h))
        return self.head(self.norm(x))


def spelt_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class Block(nn.Module):
    """GPT-2's, BERT's and ViT's, as far as their work goes."""

    def __init__(self, width, heads, causal=False):
        super().__init__()
        self.heads, self.causal, self.norms = heads, causal, nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x).flatten(0, 1)).view(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        x = x + self.out(attend(q, k, v, False, self.causal).transpose(1, 2).flatten(2))
        return x + self.down(spelt_gelu(self.up(self.norms[1](x))))


def convolution(given, filters, kernel, stride=1, groups=1, relu=True):
    layers = nn.Conv2d(given, filters, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(filters)
    return nn.Sequential(*layers, *[nn.ReLU()] * relu)


class Bottleneck(nn.Module):
    def __init__(self, given, width, stride, strides_first):
        super().__init__()
        first, second = (stride, 1) if strides_first else (1, stride)
        self.reduce, self.mix = convolution(given, width, 1, first), convolution(width, width, 3, second)
        self.widen = convolution(width, 4 * width, 1, relu=False)
        self.shortcut = convolution(given, 4 * width, 1, stride, relu=False) if given != 4 * width else nn.Identity()

    def forward(self, x):
        return (self.widen(self.mix(self.reduce(x))) + self.shortcut(x)).relu()


def classifier(features):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 1000)


def resnet50(strides_first=True):
    """The paper's strides in each stage's first 1x1, where torchvision's strides in the 3x3."""
    layers, given = [convolution(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for number in range(count):
            layers.append(Bottleneck(given, width, 1 + (number == 0 and width > 64), strides_first))
            given = 4 * width
    return nn.Sequential(*layers, *classifier(given))


def mobilenetv2():
    layers, given = [convolution(3, 32, 3, 2)], 32
    for growth, width, count, stride in (
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ):
        for number in range(count):
            wide = growth * given
            layers += [convolution(given, wide, 1)] * (growth > 1)
            layers += [convolution(wide, wide, 3, 1 if number else stride, wide), convolution(wide, width, 1)]
            given = width
    return nn.Sequential(*layers, convolution(given, 1280, 1), *classifier(1280))


def dense_top(features):
    return nn.Flatten(), nn.Linear(features, 4096), nn.Linear(4096, 4096), nn.Linear(4096, 1000)


def vgg16():
    layers, given = [], 3
    for width, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        layers += [*(convolution(width if number else given, width, 3) for number in range(count)), nn.MaxPool2d(2)]
        given = width
    return nn.Sequential(*layers, *dense_top(512 * 49))


def alexnet():
    pool = nn.MaxPool2d(3, 2)
    middle = convolution(256, 384, 3), convolution(384, 384, 3, groups=2), convolution(384, 256, 3, groups=2)
    return nn.Sequential(
        nn.Conv2d(3, 96, 11, 4), pool, convolution(96, 256, 5, groups=2), pool, *middle, pool, *dense_top(9216)
    )
