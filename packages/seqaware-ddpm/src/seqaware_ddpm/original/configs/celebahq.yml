# CelebA-HQ at 256 px. The published model has K = 2 and lamda = 0.1.
# The preset `original` holds every value that is not named here.
preset: original
dataset: CELEBAHQ
model: {image_size: 256, ch_mult: [1, 1, 2, 2, 4, 4], dropout: 0}
per_device_batch_size: 6
epochs: 900
snapshot_freq: 10
optim: {lr: 2.0e-5, grad_clip: null}
ema_rate: 0.999
workers: 32
sampling: {batch_size: 10}
