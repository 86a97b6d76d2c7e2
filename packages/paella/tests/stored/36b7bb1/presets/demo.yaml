preset: demo
device: auto
cpu_kernels: true
precision: fp32
nproc: 1
nnodes: 1
node_rank: 0
master_address: 127.0.0.1
master_port: 29500
collective_timeout: 1800
workers: 0
deterministic: true
tf32: false
source:
  split: null
  image_column: null
  caption_column: null
  label_column: null
  class_caption: '{}'
  max_samples: null
  fast_images: false
  max_bad_share: 0.5
  stream_timeout: 60.0
  table: null
  reader: 2
data: null
run_dir: runs/paella
init_from: null
seed: 0
max_steps: 1200
epochs: null
time_budget: null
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
keep_last: 3
keep_every: 0
post_hoc_ema: false
post_hoc_every: null
val_data: null
val_share: 0.0
val_samples: 256
eval_every: null
best_by: val_loss
log_every: 100
sample_every: 400
wandb_project: null
wandb_entity: null
wandb_name: null
tensorboard: false
dry_run: false
unet:
  c_hidden: 128
  c_r: 32
  down_levels:
  - 1
  - 1
  - 1
  up_levels:
  - 2
  - 3
  - 1
  num_heads: 4
  transformer_depth: 1
sampling:
  steps: 6
  temperature:
  - 0.3
  - 0.1
  guidance: 1.5
  guidance_mode: standard
  typical_mass: null
  typical_min_tokens: 1
  renoise_steps: null
  renoise_mode: start
image_size: 32
tokenizer: patches
num_codebook_vectors: 256
patch_size: 4
text_encoders:
- demo
text_length: 77
attend_to_padding: false
filter_metadata: false
cache: false
fast_init: true
optimizer: adamw
lr: 0.004
cooldown_share: 0.0
warmup_steps: 0.1
finetune: false
beta2: 0.99
eps: 1.0e-08
weight_decay: 0.01
max_grad_norm: 1.0
label_smoothing: 0.1
dropout: 0.0
text_dropout: 0.1
ema_decay: 0.99
log_captions: true
prompts:
- a large red circle in the centre on a white background
- a small blue cross in the top left on a black background
- a large yellow triangle in the bottom right on a grey background
- a small green square in the top right on a white background
devices: []
versions:
  format: 1
  paella: 0.1.0
  gencore: 0.1.0
  torch: 2.14.1
