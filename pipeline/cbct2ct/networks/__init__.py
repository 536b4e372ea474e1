"""The U-Net and how it is run over a volume. Bundle configs name these."""

from cbct2ct.networks.inferer import SliceStackInferer
from cbct2ct.networks.trained import load_trained, load_weights
from cbct2ct.networks.unet import UNet
