"""The settings of sampling and scoring, which a trained model keeps as its defaults."""

import itertools
import math
import re
from dataclasses import dataclass

from gencore import UserError
from gencore.settings import Count, NonNegative, PositiveCount

_MAX_SAMPLES = 10_000_000


@dataclass(frozen=True)
class EvalConfig:
    """Sampling, and the distance to real images."""

    every: Count = 0
    """Steps between distances, also measured at the last step; 0 for none."""
    cfg_scales: tuple[float | None, ...] = (1.3,)
    """Guidance scales, each with its own pictures and scores. None and 1 are unguided. The last
    one is the model's default for sampling."""
    num_samples: PositiveCount = 240
    """Images to generate for each scale."""
    seeds: str = "100000-149999"
    """One for each image, such as 1,2,5-10. The first num_samples are used."""
    class_idx: Count | None = None
    """Generate this class only, not random ones."""
    num_steps: PositiveCount = 128
    """Steps of the Heun sampler; all but the last call the model twice."""
    churn: NonNegative = 128.0
    """EDM's S_churn: how much fresh noise the sampler adds."""
    batch_size: PositiveCount = 100
    """Images generated at once on each device."""
    reference: str | None = None
    """Real images, or an .npz file with their mu and sigma. Unset: the training images."""
    reference_count: PositiveCount | None = 1000
    """The most real images to use; None for all."""
    features: str = "demo"
    """inception, inception:PATH, dinov2, or another image encoder."""
    feature_size: PositiveCount | None = None
    """Side of that encoder's input, if not its own. Smaller is faster."""
    feature_batch_size: PositiveCount = 64
    """Images that it reads at once."""
    save_images: bool = False
    """Keep each evaluation's images, in a folder of their own under fid/."""
    subdirs: bool = False
    """Put those in a folder for each thousand seeds."""

    def seed_list(self) -> list[int]:
        ranges = []
        for part in self.seeds.split(","):
            found = re.fullmatch(r"\s*(\d{1,18})\s*(?:[-–]\s*(\d{1,18})\s*)?", part)
            if found is None or int(found[2] or found[1]) < int(found[1]):
                raise UserError(f"`seeds` must be like 1,2,5-10, but holds {part!r}.")
            ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1))
        if self.num_samples > _MAX_SAMPLES:
            raise UserError(f"`num_samples` may be at most {_MAX_SAMPLES:,}.")
        seeds = list(dict.fromkeys(itertools.islice(itertools.chain(*ranges), self.num_samples)))
        if len(seeds) < self.num_samples:
            raise UserError(
                f"`num_samples` is {self.num_samples}, but `seeds` ({self.seeds}) gives "
                f"{len(seeds)} different ones. Widen the range, without repeats, or ask for fewer."
            )
        return seeds

    def scales(self) -> list[float]:
        """Each once, with 1 for unguided."""
        scales = [1.0 if scale is None else scale for scale in self.cfg_scales]
        if not scales or not all(map(math.isfinite, scales)):
            raise UserError("`cfg_scales` needs one finite number or more; 1 is unguided.")
        return list(dict.fromkeys(scales))
