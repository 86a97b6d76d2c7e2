"""A trained U-Net with its tokenizer and text encoders, read from our files or the original's."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gencore import UserError
from gencore.encoders import TextFeatures
from gencore.layers import swap_in_cpu_kernels
from gencore.pictures import to_uint8
from gencore.processes import mark_each_call
from gencore.runs import BasePipeline, SavedModel, in_batches, load_into, read_model
from gencore.settings import updated
from paella.config import Config, Sampling
from paella.data.text import NO_TEXT, TextReader, TextRecipe
from paella.data.tokenizer import PREFIX, Tokenizer, open_tokenizer
from paella.method.sampler import sample_tokens
from paella.method.unet import DenoiseUNet
from paella.migrations import upgraded_model_config
from paella.original.checkpoints import read_original


class Pipeline(BasePipeline[DenoiseUNet]):
    """The U-Net that `describe` gave `description` for. Frozen parts load when first needed."""

    def __init__(
        self,
        network: DenoiseUNet,
        description: Mapping[str, Any],
        tokenizer: Tokenizer | None,
        reader: TextReader | None = None,
        saved: SavedModel | None = None,
    ) -> None:
        super().__init__(network, saved)
        self.image_size: int | None = description["image_size"]  # the original's files do not say
        self.sampling = updated(Sampling(), description["sampling"])
        self.text_recipe = TextRecipe(**description["text"])
        self._tokenizer, self._reader = tokenizer, reader

    @property
    def is_unconditional(self) -> bool:
        return tuple(self.text_recipe.text_encoders) == NO_TEXT

    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            if self.network.num_labels != 8192:
                raise UserError("This model does not hold its tokenizer. Give it with --tokenizer.")
            self._tokenizer = open_tokenizer("rudalle")
        if self._tokenizer.vocabulary != self.network.num_labels:
            raise UserError(
                f"The tokenizer has {self._tokenizer.vocabulary} tokens, but the model "
                f"{self.network.num_labels}. Give the tokenizer that it was trained with."
            )
        return self._tokenizer.to(self.device)

    def text_reader(self) -> TextReader:
        if not self.text_recipe.text_encoders:
            raise UserError("This model does not record its text encoders. Give --text-encoders.")
        if self._reader is None or self._reader.device != self.device:
            reader = TextReader(self.text_recipe, self.device)
            require_text_widths(self.network.sizes, reader)
            self._reader = reader
        return self._reader

    def conditions(self, prompts: Sequence[str | None]) -> TextFeatures:
        """Prompts that are all None get the zeros that stand for no text, and need no encoder."""
        if any(prompts) and self.is_unconditional:
            raise UserError("This model was trained without captions. Leave out the prompt.")
        if any(prompt is not None for prompt in prompts):
            return self.text_reader()([prompt or "" for prompt in prompts])
        zeros = self.network.clf.weight.new_zeros
        count, sizes = len(prompts), self.network.sizes
        return TextFeatures(zeros(count, sizes["c_clip"]), zeros(count, 1, sizes["context_dim"]))

    def side(self) -> int:
        """The default side of a picture, in pixels."""
        return self.image_size or 32 * self.tokenizer().stride

    def sample(self, prompts: Sequence[str | None], *, seed: int = 0, **options: Any) -> Tensor:
        """An image (B, 3, H, W) in [0, 1] for each prompt; `options` go to `sample_tokens`."""
        tokenizer = self.tokenizer()
        side = self.side() // tokenizer.stride
        defaults = {"size": (side, side), "generator": seeded(seed, self.device)}
        options = {**asdict(self.sampling), **defaults, **options}
        return tokenizer.decode(sample_tokens(self.network, *self.conditions(prompts), **options))

    def generate(
        self,
        prompts: str | Sequence[str | None] | None = None,
        *,
        num: int = 1,
        steps: int | None = None,
        guidance: float | None = None,
        seed: int | torch.Generator = 0,
        batch_size: int = 16,
        floats: bool = False,
        **options: Any,
    ) -> Tensor:
        """`num` images for each prompt, (N, 3, H, W) on the CPU: uint8, or `floats` in [0, 1].

        `steps` and `guidance` default to the model's own. A guidance of 1 is none. Other `options`
        go to `sample_tokens`.
        """
        prompts = [prompts] if prompts is None or isinstance(prompts, str) else prompts
        if not prompts or min(num, batch_size, 1 if steps is None else steps) < 1:
            raise UserError("Give a prompt or None, and a num, steps and batch_size of 1 or more.")
        generator = seed if isinstance(seed, torch.Generator) else seeded(seed, self.device)
        given = {"steps": steps, "guidance": guidance, "generator": generator}
        options |= {name: value for name, value in given.items() if value is not None}
        batches = in_batches([prompt for prompt in prompts for _ in range(num)], batch_size)
        drawn = (self.sample(batch, **options) for batch in batches)
        return torch.cat([(images if floats else to_uint8(images)).cpu() for images in drawn])


def load(
    model: str | Path,
    device: str | torch.device = "cpu",
    *,
    tokenizer: str | None = None,
    text_encoders: Sequence[str] = (),
    ema_width: float | None = None,
    cpu_kernels: bool = True,
) -> Pipeline:
    """A run, an export, a Hub repository, or the original's model.pt with its frozen parts."""
    saved = read_paella(model, ema_width)
    about, weights, tensors = dict(saved.description), unet_weights(saved), saved.tensors
    if tokenizer is not None:
        named = open_tokenizer(tokenizer)
        about["tokenizer"], tensors = named.description, weights | named.tensors()
    if text_encoders:
        about["text"] = {**about["text"], "text_encoders": list(text_encoders)}
    saved = replace(saved, description=about, tensors=tensors)
    unet = load_into(lambda: DenoiseUNet(**about["sizes"]), weights, model, device)
    mark_each_call(unet.clf)  # the sampler calls the U-Net in two parts, and this ends it
    if cpu_kernels and unet.clf.weight.device.type == "cpu":
        swap_in_cpu_kernels(unet)
    return Pipeline(unet, about, Tokenizer.from_saved(saved, model), saved=saved)


def read_paella(model: str | Path, ema_width: float | None = None) -> SavedModel:
    saved = read_model(model, "paella", ema_width) or read_original(Path(model).expanduser())
    if "sizes" not in saved.description:
        raise UserError(f"{model} holds only a tokenizer. Give a trained model.")
    return replace(saved, config=upgraded_model_config(saved.config))


def describe(unet: DenoiseUNet, tokenizer: Tokenizer, config: Config) -> dict[str, Any]:
    return {
        "sizes": unet.sizes,
        "tokenizer": tokenizer.description,
        "text": asdict(text_recipe(config)),
        "image_size": config.image_size,
        "sampling": asdict(config.sampling),
    }


def text_recipe(config: Config) -> TextRecipe:
    return TextRecipe(config.text_encoders, config.text_length, config.attend_to_padding)


def unet_weights(saved: SavedModel) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in saved.tensors.items() if not name.startswith(PREFIX)}


def require_text_widths(sizes: Mapping[str, Any], reader: TextReader) -> None:
    if reader.widths != (sizes["c_clip"], sizes["context_dim"]):
        raise UserError(
            f"The model reads text features of widths {sizes['c_clip'], sizes['context_dim']}, "
            f"but these encoders give {reader.widths}. Give the "
            "--text-encoders that it was trained with."
        )


def seeded(seed: int, device: torch.device) -> torch.Generator:
    """On the GPU where there is one: each step draws a number for every label at every place."""
    return torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(seed)
