from .config import Config as Config
from .method.noise_schedule import antithetic_timesteps as antithetic_timesteps
from .method.noise_schedule import beta_schedule as beta_schedule
from .method.noise_schedule import sampling_timesteps as sampling_timesteps
from .method.objective import sequence_aware_loss as sequence_aware_loss
from .method.pixels import data_transform as data_transform
from .method.pixels import inverse_data_transform as inverse_data_transform
from .method.sampler import sample_images as sample_images
from .method.unet import UNet as UNet
from .pipeline import load as load
from .train import train as train

__version__: str
