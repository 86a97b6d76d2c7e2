preset: modern
device: cpu
cpu_kernels: true
precision: auto
nproc: 1
nnodes: 1
node_rank: 0
master_address: 127.0.0.1
master_port: 29500
collective_timeout: 1800
workers: 0
deterministic: true
tf32: true
source:
  split: null
  image_column: null
  caption_column: null
  label_column: null
  class_caption: '{}'
  max_samples: null
  fast_images: true
  max_bad_share: 0.5
  stream_timeout: 60.0
  table: null
  reader: 2
data: /tmp/tmpwu7mh0ud/data
run_dir: run
init_from: null
seed: 0
max_steps: 158
epochs: null
time_budget: 15s
global_batch_size: 32
device_batch_size: null
accumulation: 1
compile: false
activation_checkpointing: false
peak_tflops: null
fused_adamw: false
sharding: ddp
skip_nonfinite: 0
save_every: 500
keep_last: 1
keep_every: 0
post_hoc_ema: false
post_hoc_every: null
val_data: null
val_share: 0.2
val_samples: 256
eval_every: null
best_by: val_loss
log_every: 1
sample_every: 53
wandb_project: null
wandb_entity: null
wandb_name: null
tensorboard: false
dry_run: false
unet:
  c_hidden: 32
  c_r: 32
  down_levels:
  - 1
  - 1
  up_levels:
  - 1
  - 1
  num_heads: 4
  transformer_depth: 1
sampling:
  steps: 2
  temperature:
  - 1.3
  - 0.7
  guidance: 3.0
  guidance_mode: standard
  typical_mass: null
  typical_min_tokens: 1
  renoise_steps: null
  renoise_mode: start
image_size: 16
tokenizer: smooth-patches
num_codebook_vectors: 8
patch_size: 4
text_encoders:
- demo
text_length: 24
attend_to_padding: false
filter_metadata: false
cache: true
fast_init: true
optimizer: muon
lr: 0.004
cooldown_share: 0.5
warmup_steps: 0.02
finetune: false
beta2: 0.99
eps: 1.0e-08
weight_decay: 0.01
max_grad_norm: 1.0
label_smoothing: 0.0
dropout: 0.1
text_dropout: 0.1
ema_decay: 0.683544
log_captions: true
prompts:
- a furry cat
- a red ball
- a horse
- a river bank at sunset
devices: []
versions:
  format: 1
  paella: 0.1.0
  gencore: 0.1.0
  torch: 2.14.1
