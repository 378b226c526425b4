"""The ResNets and MobileNetV2 of `models`, and the training step of `training`, in PyTorch."""

from collections.abc import Callable

import torch
from torch import nn

from benchmarks import models


def _conv_norm(
    c_in: int, c_out: int, size: int = 1, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    conv = nn.Conv2d(c_in, c_out, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(c_out))


class _Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x).add_(self.shortcut(x))


def _head(channels: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


def _resnet(like: models.ResNet) -> nn.Module:
    channels, relu = like.width, nn.ReLU(inplace=True)
    layers = [_conv_norm(3, channels, 7, 2), relu, nn.MaxPool2d(3, 2, 1)]
    for stage, depth in enumerate(like.depths):
        inner, outer = like.inner_width << stage, 4 * like.width << stage
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            branch = nn.Sequential(
                _conv_norm(channels, inner),
                relu,
                _conv_norm(inner, inner, 3, stride, like.groups),
                relu,
                _conv_norm(inner, outer),
            )
            shortcut = nn.Identity() if block else _conv_norm(channels, outer, 1, stride)
            layers += [_Residual(branch, shortcut), relu]
            channels = outer
    return nn.Sequential(*layers, *_head(channels, like.classes))


def _mobilenet(like: models.MobileNetV2) -> nn.Module:
    channels, relu6 = like.width, nn.ReLU6(inplace=True)
    layers = [_conv_norm(3, channels, 3, 2), relu6]
    for expansion, outer, depth, first_stride in like.stages:
        for block in range(depth):
            inner = expansion * channels
            branch = nn.Sequential(
                *([_conv_norm(channels, inner), relu6] if expansion > 1 else []),
                _conv_norm(inner, inner, 3, 1 if block else first_stride, groups=inner),
                relu6,
                _conv_norm(inner, outer),
            )
            layers.append(_Residual(branch, nn.Identity()) if block else branch)
            channels = outer
    layers += [_conv_norm(channels, like.head_width), relu6]
    return nn.Sequential(*layers, *_head(like.head_width, like.classes))


def build(like: models.Network) -> nn.Module:
    if isinstance(like, models.ResNet):
        return _resnet(like)
    if isinstance(like, models.MobileNetV2):
        return _mobilenet(like)
    raise ValueError(f"There is no PyTorch version of {type(like).__name__}.")


def make_step(case: models.Case) -> Callable[[], None]:
    """Eager, in float32 and with channels last, which is oneDNN's faster layout."""
    model = build(case.model).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    images = torch.randn(case.input_shape).movedim(-1, 1)
    labels = torch.randint(case.model.classes, case.input_shape[:1])

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step
