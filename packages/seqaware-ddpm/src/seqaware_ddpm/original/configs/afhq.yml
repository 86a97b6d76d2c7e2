# AFHQv2 at 64 px. The published model has K = 2 and lamda = 0.2.
# The preset `original` holds every value that is not named here.
preset: original
dataset: AFHQ
model: {image_size: 64, ch_mult: [1, 2, 2, 2, 4]}
random_flip: true
per_device_batch_size: 32
epochs: 2000
sampling: {batch_size: 100}
