preset: small
device: auto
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
data: null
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
run_dir: runs/paella
init_from: null
seed: 0
max_steps: 2000
global_batch_size: 16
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
log_every: 50
sample_every: 500
wandb_project: null
wandb_entity: null
wandb_name: null
tensorboard: false
dry_run: false
unet:
  c_hidden: 256
  c_r: 32
  down_levels:
  - 1
  - 1
  - 1
  - 1
  up_levels:
  - 2
  - 2
  - 2
  - 1
  num_heads: 4
  transformer_depth: 1
sampling:
  steps: 12
  temperature:
  - 0.3
  - 0.1
  guidance: 1.5
  guidance_mode: standard
  typical_mass: null
  typical_min_tokens: 1
  renoise_steps: null
  renoise_mode: start
image_size: 64
tokenizer: patches
num_codebook_vectors: null
patch_size: 4
text_encoders:
- sentence-transformers/all-MiniLM-L6-v2
- google-t5/t5-small
text_length: 24
attend_to_padding: false
filter_metadata: false
cache: true
fast_init: true
lr: 0.003
finetune: false
beta2: 0.99
eps: 1.0e-08
weight_decay: 0.01
max_grad_norm: 1.0
label_smoothing: 0.1
text_dropout: 0.1
ema_decay: 0.99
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
