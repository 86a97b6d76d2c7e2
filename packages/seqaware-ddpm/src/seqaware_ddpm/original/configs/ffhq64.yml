# FFHQ at 64 px. The published model has K = 2 and lamda = 0.5.
# The preset `original` holds every value that is not named here.
preset: original
dataset: FFHQ64
model: {image_size: 64, ch_mult: [1, 2, 2, 2, 4]}
random_flip: true
per_device_batch_size: 64
epochs: 1500
