from .config import Config as Config
from .evaluate import frechet_distance as frechet_distance
from .method.dit import DiT as DiT
from .method.objective import denoise as denoise
from .method.objective import edm_loss as edm_loss
from .method.objective import sample_latents as sample_latents
from .method.objective import training_sigmas as training_sigmas
from .method.sampler import sigma_schedule as sigma_schedule
from .method.token_dropping import choose_tokens as choose_tokens
from .pipeline import heun_sample as heun_sample
from .pipeline import load as load
from .train import train as train

__version__: str
