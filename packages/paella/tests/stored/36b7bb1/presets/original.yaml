preset: original
device: auto
cpu_kernels: true
precision: fp32
nproc: 1
nnodes: 1
node_rank: 0
master_address: 127.0.0.1
master_port: 29500
collective_timeout: 1800
workers: 10
deterministic: true
tf32: false
source:
  split: null
  image_column: 1600px
  caption_column: image_alt,image_caption
  label_column: null
  class_caption: '{}'
  max_samples: null
  fast_images: false
  max_bad_share: 0.5
  stream_timeout: 60.0
  table: null
  reader: 2
data: gigant/oldbookillustrations_2
run_dir: runs/paella
init_from: null
seed: 0
max_steps: 501000
epochs: null
time_budget: null
global_batch_size: 16
device_batch_size: 16
accumulation: 1
compile: false
activation_checkpointing: false
peak_tflops: null
fused_adamw: false
sharding: ddp
skip_nonfinite: 0
save_every: 1000
keep_last: 3
keep_every: 50000
post_hoc_ema: false
post_hoc_every: null
val_data: null
val_share: 0.0
val_samples: 256
eval_every: null
best_by: val_loss
log_every: 50
sample_every: 1000
wandb_project: null
wandb_entity: null
wandb_name: null
tensorboard: false
dry_run: false
unet:
  c_hidden: 1280
  c_r: 64
  down_levels:
  - 4
  - 8
  - 16
  - 32
  up_levels:
  - 32
  - 16
  - 8
  - 4
  num_heads: 8
  transformer_depth: 1
sampling:
  steps: 12
  temperature:
  - 1.0
  - 1.0
  guidance: null
  guidance_mode: standard
  typical_mass: 0.2
  typical_min_tokens: 1
  renoise_steps: null
  renoise_mode: start
image_size: 256
tokenizer: rudalle
num_codebook_vectors: 8192
patch_size: 4
text_encoders:
- open_clip:ViT-H-14/laion2b_s32b_b79k
- google/t5-v1_1-large
text_length: 77
attend_to_padding: true
filter_metadata: false
cache: false
fast_init: false
optimizer: adamw
lr: 0.0003
cooldown_share: 0.0
warmup_steps: 0.1
finetune: false
beta2: 0.999
eps: 1.0e-08
weight_decay: 0.01
max_grad_norm: 5.0
label_smoothing: 0.1
dropout: 0.0
text_dropout: 0.1
ema_decay: 0.0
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
