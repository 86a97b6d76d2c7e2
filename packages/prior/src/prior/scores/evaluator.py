"""How good a prior is on some pairs. Each score stands beside a baseline that ignores the text."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from gencore.demo import oracle_accuracy
from prior.commands.arguments import Sampling
from prior.data.embedding_space import EmbeddingSpace
from prior.method.model import PriorModel
from prior.method.objective import prior_loss
from prior.method.sampler import sample_embeddings
from prior.scores.gallery import Gallery

_BATCH = 256


def draw(model: PriorModel, space: EmbeddingSpace, text: Tensor, sampling: Sampling) -> Tensor:
    """One embedding for each row of `text`, on the CPU. Training's generator is left alone."""
    device = next(model.parameters()).device
    generator = torch.Generator().manual_seed(sampling.seed)
    samples = [
        sample_embeddings(
            model,
            space.to_model(rows).to(device),
            torch.randn(len(rows), model.image_dim, generator=generator).to(device),
            steps=sampling.steps,
            guidance=sampling.guidance,
            sampler=sampling.sampler,
            generator=generator,
        )
        for rows in text.split(_BATCH)
    ]
    return space.from_model(torch.cat(samples)).cpu()


def score(
    model: PriorModel,
    space: EmbeddingSpace,
    pairs: Gallery,
    sampling: Sampling,
    *,
    is_demo: bool = False,
    shared_space: bool = False,
) -> dict[str, float]:
    """The baseline is the same model and noise with zeros for text."""
    scores: dict[str, float] = {}
    for suffix, text in (("", pairs.text), ("_baseline", torch.zeros_like(pairs.text))):
        samples = draw(model, space, text, sampling)
        own = {"loss": _loss(model, space, pairs.image, text, sampling.seed)}
        own |= _closeness(samples, pairs, is_demo)
        if shared_space:
            own["text_cosine"] = _cosine(samples, pairs.text)
        scores |= {name + suffix: value for name, value in own.items()}
    scores = dict(sorted(scores.items()))
    # Always answering with the mean gets a high cosine, and no spread.
    scores["cosine_of_mean"] = _cosine(normalize(pairs.image).mean(0, keepdim=True), pairs.image)
    scores["spread_of_data"] = _spread(pairs.image)
    if shared_space:
        scores["text_cosine_of_data"] = _cosine(pairs.image, pairs.text)
    return scores


def _closeness(samples: Tensor, pairs: Gallery, is_demo: bool) -> dict[str, float]:
    nearest = pairs.nearest(samples, 5)
    hits = nearest == torch.arange(len(samples))[:, None]
    found = [pairs.captions[index] for index in nearest[:, 0].tolist()]
    scores = {
        "cosine": _cosine(samples, pairs.image),
        "recall_at_1": hits[:, 0].double().mean().item(),
        "recall_at_5": hits.any(1).double().mean().item(),
        "spread": _spread(samples),
    }
    if any(pairs.captions):  # where captions repeat, as class names do, recall cannot be high
        scores["caption_match"] = sum(map(str.__eq__, found, pairs.captions)) / len(found)
    if is_demo and pairs.thumbnails is not None:
        shown = pairs.thumbnails[nearest[:, 0]]
        scores["oracle_accuracy"] = oracle_accuracy(shown, captions=pairs.captions)
    return scores


@torch.no_grad()
def _loss(
    model: PriorModel, space: EmbeddingSpace, image: Tensor, text: Tensor, seed: int
) -> float:
    generator = torch.Generator().manual_seed(seed)
    t = (torch.randperm(len(image), generator=generator) + 0.5) / len(image)  # evenly spread
    noise = torch.randn(image.shape, generator=generator)
    device = next(model.parameters()).device
    inputs = (space.to_model(image), space.to_model(text), t, noise)
    total = 0.0
    for batch in zip(*(tensor.to(device).split(_BATCH) for tensor in inputs), strict=True):
        total += prior_loss(model, *batch).loss.item() * len(batch[0])
    return total / len(image)


def _cosine(first: Tensor, second: Tensor) -> float:
    return cosine_similarity(first, second).mean().item()


def _spread(embeddings: Tensor) -> float:
    """One minus the mean cosine between rows: 0 if all point the same way."""
    return 1 - normalize(embeddings).mean(0).square().sum().item()
