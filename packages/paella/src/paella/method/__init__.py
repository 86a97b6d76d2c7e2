"""The paper in plain torch: the U-Net, its objective and its sampler."""
