"""From noise to an image embedding: DDPM and DDIM steps with classifier-free guidance."""

import torch
from torch import Tensor, nn

from prior.method.objective import alpha_bar


@torch.no_grad()
def sample_embeddings(
    model: nn.Module,
    text: Tensor,
    noise: Tensor,
    *,
    steps: int = 60,
    guidance: float = 3.0,
    sampler: str = "ddpm",
    step_noise: Tensor | None = None,
    negative_text: Tensor | None = None,
    t_start: float = 1.0,
    t_end: float = 0.0,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Denoise `noise` (B, D) for `text` (B, E). Guidance 1 is unguided, and 0 ignores the text.

    `step_noise` is (steps, B, D); without it, DDPM draws from the CPU `generator`.
    """
    if sampler not in ("ddpm", "ddim"):
        raise ValueError(f"sampler must be 'ddpm' or 'ddim', not {sampler!r}")
    negative = torch.zeros_like(text) if negative_text is None else negative_text
    # The first point is left out: at t = 1 the clamped schedule gives artefacts.
    times = torch.linspace(t_start, t_end, steps + 2)[1:]
    alpha_bars = alpha_bar(times).tolist()
    x = noise
    for i, t in enumerate(times[:-1].tolist()):
        now, then = alpha_bars[i], alpha_bars[i + 1]
        predicted = _guided_noise(model, x, t, text, negative, guidance)
        if sampler == "ddim":
            clean = (x - (1 - now) ** 0.5 * predicted) / now**0.5
            x = then**0.5 * clean + (1 - then) ** 0.5 * predicted
            continue
        alpha = now / then
        x = (x - (1 - alpha) / (1 - now) ** 0.5 * predicted) / alpha**0.5
        if times[i + 1] != 0:
            z = torch.randn(x.shape, generator=generator) if step_noise is None else step_noise[i]
            x = x + ((1 - alpha) * (1 - then) / (1 - now)) ** 0.5 * z.to(x.device)
    return x


def _guided_noise(
    model: nn.Module, x: Tensor, t: float, text: Tensor, negative: Tensor, guidance: float
) -> Tensor:
    if guidance in (0, 1):
        return model(x, x.new_full((len(x),), t), text if guidance else negative).float()
    both = model(x.repeat(2, 1), x.new_full((2 * len(x),), t), torch.cat([text, negative]))
    with_text, without = both.float().chunk(2)
    return without + guidance * (with_text - without)
