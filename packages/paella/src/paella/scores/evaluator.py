"""The scores that belong to single examples: the loss, CLIP's cosine and the demo's oracle."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gencore.demo import judge
from gencore.encoders import load_encoder_pair, share_space
from gencore.evaluation import Means
from gencore.processes import World
from paella.data.examples import Batch
from paella.method.objective import denoising_loss
from paella.pipeline import TrainedPaella


class Evaluator:
    """Scores examples while it draws a picture for each of their captions."""

    def __init__(self, paella: TrainedPaella, world: World, smoothing: float, is_demo: bool):
        self._paella, self._world, self._smoothing = paella, world, smoothing
        self._is_demo, self._means = is_demo, Means()
        names = () if paella.is_unconditional else paella.text_recipe.text_encoders
        clip = next((name for name in names if share_space(name, name)), None)
        self._clip = None if clip is None else load_encoder_pair(clip, clip, world.device)

    def pictures(self, batches: Iterator[Batch], generator: torch.Generator) -> Iterator[Tensor]:
        paella = self._paella
        for batch in batches:
            with self._world.autocast():
                captions, tokens = batch["caption"], paella.tokenizer().encode(batch["image"])
                captions = [""] * len(captions) if paella.is_unconditional else captions
                r = torch.rand(len(tokens), device=tokens.device)
                uniform, text = torch.rand_like(tokens.float()), paella.conditions(captions)
                noise = torch.randint_like(tokens, paella.num_labels)
                loss = denoising_loss(
                    paella, tokens, *text, r, uniform, noise, None, self._smoothing
                )
                images, scores = paella.sample(captions, generator=generator), loss._asdict()
            if self._clip is not None:
                features = self._clip[0].pooled(captions), self._clip[1](images)
                scores["clip_score"] = 100 * torch.cosine_similarity(*features).clamp(min=0)
            if self._is_demo:
                scores["oracle_accuracy"] = judge(images, captions=captions)
            self._means.add(len(tokens), **scores)
            yield images

    def total(self) -> dict[str, float]:
        """Call on every rank."""
        means = self._means.total(self._world)
        perplexity = math.exp(min(means["loss"], 700))
        return {**means, "perplexity": perplexity, "examples": means["sample_count"]}
