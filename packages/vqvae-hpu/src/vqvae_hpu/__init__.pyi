from .config import Config as Config
from .data.masks import instance_colors as instance_colors
from .data.transforms import prepare_pair as prepare_pair
from .method.discriminator import PatchDiscriminator as PatchDiscriminator
from .method.lr_schedule import lr_factor as lr_factor
from .method.quantizer import MultiScaleQuantizer as MultiScaleQuantizer
from .method.vqvae import VQVAE as VQVAE
from .pipeline import load as load
from .train import train as train
from .vqgan import VQGAN as VQGAN

__version__: str
