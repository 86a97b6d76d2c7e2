# CIFAR-10 at 32 px.
# The preset `original` holds every value that is not named here.
preset: original
per_device_batch_size: 32
