"""The five kinds of `vis_encode_type`, each from `[batch, channel, height, width]` to `[batch, features]`."""

from torch import Tensor, nn

from canter.nets.mlagents.layers import linear

# Channels, kernel size and stride.
_CONVOLUTIONS = {
    "simple": ((16, 8, 4), (32, 4, 2)),
    "nature_cnn": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    "match3": ((35, 3, 1), (144, 3, 1)),
    "fully_connected": (),
}
_RESNET_STAGES = (16, 32, 32)
SMALLEST_SIDES = {"simple": 20, "nature_cnn": 36, "resnet": 15, "match3": 5, "fully_connected": 1}


class _Residual(nn.Module):
    _row_wise = True

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential()
        for _ in range(2):
            self.branch.extend([nn.SiLU(), nn.Conv2d(channels, channels, 3, padding=1)])

    def forward(self, images: Tensor) -> Tensor:
        return images + self.branch(images)


class ImageEncoder(nn.Module):
    """:param kind: "resnet" is the large network of Espeholt et al. 2018, and "match3" is for small boards."""

    _row_wise = True

    def __init__(self, shape: tuple[int, ...], kind: str, features: int, name: str) -> None:
        super().__init__()
        channels, *sides = shape
        if min(sides) < SMALLEST_SIDES[kind]:
            fitting = [other for other, side in SMALLEST_SIDES.items() if side <= min(sides)]
            raise ValueError(
                f"vis_encode_type {kind!r} needs images of at least {SMALLEST_SIDES[kind]} pixels each way, and {name} "
                f"is {sides[0]} high and {sides[1]} wide, with {channels} channels. Use {' or '.join(fitting)}."
            )
        self.layers = layers = nn.Sequential()
        for width, kernel, stride in _CONVOLUTIONS.get(kind, [(width, 3, 2) for width in _RESNET_STAGES]):
            if kind == "resnet":
                layers.extend([nn.Conv2d(channels, width, 3, padding=1), nn.MaxPool2d(kernel, stride)])
                layers.extend([_Residual(width), _Residual(width)])
            else:
                layers.extend([nn.Conv2d(channels, width, kernel, stride), nn.LeakyReLU()])
            channels, sides = width, [(side - kernel) // stride + 1 for side in sides]
        dense = [nn.Flatten(), linear(channels * sides[0] * sides[1], features, gain=1.41)]
        layers.extend([nn.SiLU(), *dense, nn.ReLU()] if kind == "resnet" else [*dense, nn.LeakyReLU()])

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)
