from .base import ImageEncoder as ImageEncoder
from .base import TextEncoder as TextEncoder
from .base import TextFeatures as TextFeatures
from .from_open_clip import encode_clip_text as encode_clip_text
from .loading import load_encoder_pair as load_encoder_pair
from .loading import load_image_encoder as load_image_encoder
from .loading import load_text_encoder as load_text_encoder
from .loading import share_space as share_space
