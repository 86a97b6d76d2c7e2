from .config import Config as Config
from .data.text import encode_clip_text as encode_clip_text
from .data.vqgan import GumbelVQGAN as GumbelVQGAN
from .method.objective import add_noise as add_noise
from .method.objective import denoising_loss as denoising_loss
from .method.objective import gamma as gamma
from .method.objective import one_cycle as one_cycle
from .method.sampler import sample_tokens as sample_tokens
from .method.sampler import typical_filter as typical_filter
from .method.unet import DenoiseUNet as DenoiseUNet
from .pipeline import load as load
from .train import train as train

__version__: str
