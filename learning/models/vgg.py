from collections import OrderedDict

from torch import nn

from ..images import Shape
from .base import Model, pooled_head


class Vgg16(Model):
    """VGG-16 with BatchNorm and, as is usual on small images, one linear layer (Simonyan, 2015)."""

    kind = "vgg16"
    static = True

    def __call__(self, shape: Shape, classes: int) -> nn.Module:
        from torchvision.models import vgg

        features = vgg.make_layers(vgg.cfgs["D"], batch_norm=True)
        features[0] = nn.Conv2d(shape.channels, 64, 3, padding=1)
        for layer in features:
            if isinstance(layer, nn.MaxPool2d):
                layer.ceil_mode = True  # or five halvings leave nothing of a side under 32
        # Outside `features`, so that this name gives the last convolutional map.
        pool = features.pop(-1)
        return nn.Sequential(OrderedDict(features=features, pool=pool) | pooled_head(512, classes))
