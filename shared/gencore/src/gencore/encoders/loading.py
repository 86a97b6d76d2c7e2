"""From an encoder's name to the library that loads it."""

from gencore.demo.grid import CELLS
from gencore.encoders import from_open_clip, from_transformers, weight_free
from gencore.encoders.base import Device, ImageEncoder, TextEncoder
from gencore.errors import UserError

_MAX_LENGTH = 77
_MAX_SIZE = 4096


def load_text_encoder(
    name: str,
    device: Device = "cpu",
    *,
    max_length: int | None = _MAX_LENGTH,
    attend_to_padding: bool = False,
) -> TextEncoder:
    """Load "demo", "open_clip:ARCHITECTURE/WEIGHTS", or a transformers name or folder.

    A `max_length` of None is the model's limit.
    With `attend_to_padding`, a transformers model gets no mask and its mean takes in every row.
    """
    if max_length is not None and max_length < 3:
        raise UserError(f"A text encoder needs a length of at least 3 tokens, not {max_length}.")
    if name == "demo":
        return weight_free.text_encoder(device, max_length)
    if name.startswith(from_open_clip.PREFIX):
        clip = from_open_clip.load_model(name, "text encoder")
        return from_open_clip.text_encoder(name, clip, device, max_length)
    model = from_transformers.load_model(name, "text")
    return from_transformers.text_encoder(name, model, device, max_length, attend_to_padding)


def load_image_encoder(
    name: str, device: Device = "cpu", *, size: int | None = None
) -> ImageEncoder:
    """Load an encoder named as for `load_text_encoder`. `size` replaces its own input side."""
    _check_size(name, size)
    if name == "demo":
        return weight_free.image_encoder(device, size)
    if name.startswith(from_open_clip.PREFIX):
        clip = from_open_clip.load_model(name, "image encoder", size)
        return from_open_clip.image_encoder(name, clip, device)
    model = from_transformers.load_model(name, "image")
    return from_transformers.image_encoder(name, model, device, size)


def load_encoder_pair(
    text_name: str,
    image_name: str,
    device: Device = "cpu",
    *,
    image_size: int | None = None,
    max_length: int | None = _MAX_LENGTH,
) -> tuple[TextEncoder, ImageEncoder]:
    """Both encoders. Two towers of one model come from one reading of its weights."""
    _check_size(image_name, image_size)
    if not share_space(text_name, image_name):
        text = load_text_encoder(text_name, device, max_length=max_length)
        return text, load_image_encoder(image_name, device, size=image_size)
    if text_name.startswith(from_open_clip.PREFIX):
        clip = from_open_clip.load_model(text_name, "encoder", image_size)
        image = from_open_clip.image_encoder(image_name, clip, device)
        return from_open_clip.text_encoder(text_name, clip, device, max_length), image
    model = from_transformers.load_model(text_name, "text")
    text = from_transformers.text_encoder(text_name, model, device, max_length, False)
    return text, from_transformers.image_encoder(image_name, model, device, image_size)


def share_space(text_name: str, image_name: str) -> bool:
    """Whether the two are towers of one model, so that their embeddings can be compared."""
    if text_name != image_name or text_name == "demo":
        return False
    is_open_clip = text_name.startswith(from_open_clip.PREFIX)
    return is_open_clip or from_transformers.has_two_towers(text_name)


def _check_size(name: str, size: int | None) -> None:
    least = CELLS if name == "demo" else 1
    if size is not None and not least <= size <= _MAX_SIZE:
        raise UserError(
            f"The image encoder {name!r} needs a size from {least} to {_MAX_SIZE}, not {size}."
        )
