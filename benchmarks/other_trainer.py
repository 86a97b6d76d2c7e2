"""Trains denoising-diffusion-pytorch as its README does, and writes samples for quality.py.

    pip install denoising-diffusion-pytorch
    OMP_NUM_THREADS=1 python benchmarks/other_trainer.py flowers/train runs/other --size 32
    python benchmarks/quality.py flowers runs/other/samples --size 128 --num 300

Only training counts as time, and only this process's share of the processor. Mixed precision is
left off, since it is fp16 for GPUs. A folder that has a trained model is only sampled again.
"""

import argparse
import time
from pathlib import Path

import torch
from denoising_diffusion_pytorch import GaussianDiffusion, Trainer, Unet
from torchvision.utils import save_image

AT_ONCE = 25


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--size", type=int, default=32, help="of the pictures, in pixels")
    parser.add_argument("--minutes", type=float, default=60, help="of training")
    parser.add_argument("--num", type=int, default=300, help="samples to write")
    parser.add_argument("--steps", type=int, default=250, help="of DDIM")
    args = parser.parse_args()

    (samples := args.out / "samples").mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    network = Unet(dim=64, dim_mults=(1, 2, 4, 8), flash_attn=True)
    trainer = Trainer(
        GaussianDiffusion(network, image_size=args.size, sampling_timesteps=args.steps),
        args.data,
        train_batch_size=32,
        gradient_accumulate_every=2,
        train_lr=8e-5,
        ema_decay=0.995,
        calculate_fid=False,
        save_and_sample_every=10**9,
        results_folder=args.out,
    )
    if (args.out / "model-last.pt").exists():
        trainer.load("last")
    else:
        end = time.process_time() + 60 * args.minutes
        while time.process_time() < end:
            trainer.train_num_steps = trainer.step + 1
            trainer.train()
        trainer.save("last")

    model = trainer.ema.ema_model.eval()
    for first in range(0, args.num, AT_ONCE):
        torch.manual_seed(first)
        for number, image in enumerate(model.sample(min(AT_ONCE, args.num - first)), first):
            save_image(image, samples / f"{number:05d}.png")
    print(f"{args.num} samples after {trainer.step} steps are in {samples}.")


if __name__ == "__main__":
    main()
