# The original's settings, for `mdt-latent-train key=value`. Copy this folder to make your own.
defaults:
  - model: dit
  - _self_

results_dir: runs
run_name: tread_b
enable_eval: true
save_ckpt: true
load_ckpt: false
log_wandb: true
global_seed: 42
wandb:
  project: tread_github_test

dataset:
  train_path: null
  ref_path: null
  num_workers: 4
  num_classes: 1000
  resolution: 32 # of the latents
  num_channels: 4

train:
  general:
    batch_size: 256
    max_epochs: 100_000
    class_drop_prob: 0.1
    mask_ratio: null
    gradient_clipping_norm: null
  optimizer:
    _target_: torch.optim.AdamW
    lr: 1e-4
    betas: [0.9, 0.999]
    eps: 1e-8
    weight_decay: 0
  diffuser:
    _target_: edm.EDMDiffusion
  logging:
    log_interval: 100
  eval:
    eval_interval: 50_000
    cfg_scales: [null]
    fid_num_samples: 5000
    fid_batch_size: 64
    inception_path: null
    seeds: "100000-149999"
    max_batch_size: 100
    num_steps: 40
    S_churn: 0
    class_idx: null
    subdirs: false
