"""The script's flags and files keep their meaning."""

import pytest

from gencore import UserError
from gencore.settings import parse_training
from vqvae_hpu import Config

FILE = """
dataset_name: SA1B
data_dir: /data/SA-1B
data: null
batch_size: 2
num_epochs: 30
learning_rate: 1e-5
lr_scheduler: cosine
save_interval: epoch
mixed_precision: no
output_dir: out
v_patch_nums: [1, 2, 3, 4, 5, 6, 8, 10, 13, 16]
depth: 16
uncond: True
condition_model: null
"""


def parse(flags):
    return parse_training(Config, flags.split())


def test_the_original_preset_is_the_script():
    c = parse("--preset original")
    sizes = (160, (1, 1, 2, 2, 4), 2, 4096, 32, False, 0.5, 4, 3, 32, False, ())
    assert tuple(vars(c.model).values()) == sizes
    assert c.v_patch_nums == (1, 2, 3, 4, 5, 6, 8, 10, 13, 16)
    assert (c.image_size, c.mask_mode, c.code_std, c.revive_every) == (256, "residual", 1, 0)
    assert (c.global_batch_size, c.device_batch_size, c.epochs, c.seed) == (32, 4, 1000, 42)
    assert (c.lr, c.betas, c.eps, c.weight_decay) == (1e-4, (0.9, 0.999), 1e-8, 1e-4)
    assert (c.lr_scheduler, c.warmup_steps, c.max_grad_norm) == ("linear", 0.03, None)
    assert (c.disc_start, c.disc_weight, c.disc_ndf, c.disc_num_layers) == (20_000, 0.8, 64, 3)
    assert (c.pixel_loss, c.pixel_weight, c.perceptual_net, c.perceptual_weight) == (
        "l1",
        1,
        "vgg",
        1,
    )
    assert (c.precision, c.log_every, c.save_every, c.val_interval) == ("fp32", 5, 5000, 1)


def test_a_file_of_the_original_works_and_flags_beat_it(tmp_path, capsys):
    (file := tmp_path / "sa1b.yaml").write_text(FILE)
    c = parse(f"--config {file} --gpus 4 --gradient_accumulation_steps 3 --run_name first")
    assert capsys.readouterr().err.splitlines() == [
        "Accepted and, as in the original, without effect: depth, uncond, condition_model."
    ]
    assert (c.preset, c.data, c.run_dir, c.precision) == (
        "original",
        "/data/SA-1B",
        "out/first",
        "fp32",
    )
    assert (c.nproc, c.device_batch_size, c.global_batch_size, c.lr) == (4, 2, 24, 1e-5)
    assert (c.epochs, c.save_each_epoch) == (30, True)
    c = parse(f"--config {file} --max-steps 9 --save_interval 3 --run-dir mine")
    assert (c.epochs, c.max_steps, c.save_each_epoch, c.save_every) == (None, 9, False, 3)
    assert c.run_dir == "mine"


def test_the_shared_names_set_the_originals():
    c = parse("--preset original --epochs 3 --warmup-steps 7")
    assert (c.epochs, c.warmup_steps) == (3, 7)
    assert parse("--num_epochs 4").epochs == 4
    assert parse("--preset original --max-steps 4").epochs is None


def test_the_originals_coco_block_works():
    block = {"annotation_path": "a.json", "img_dir": "images", "image_size": 128}
    c = Config.create(dataset_name="coco", data=block)
    assert (c.data, c.annotations, c.image_size) == ("images", "a.json", 128)


@pytest.mark.parametrize("scales", ["1 3 6", "1,3,6", "[1, 3, 6]", "1_3_6"])
def test_scales_in_any_spelling_decide_the_image_size(scales):
    c = parse(f"--v_patch_nums {scales} --vocab_size 99")
    assert (c.v_patch_nums, c.image_size, c.model.vocab_size) == ((1, 3, 6), 12, 99)


def test_scales_follow_the_image_size():
    assert len(parse("--preset original --image_size 1024").v_patch_nums) == 14
    assert parse("--image-size 24").v_patch_nums == (1, 2, 3, 4, 6, 9, 12)


def test_fine_tuning_is_gentle_unless_told_otherwise():
    c = parse("--data photos --init-from vae.pth")
    assert (c.lr, c.revive_every, c.image_size) == (5e-5, 0, None)
    assert parse("--data photos --init-from vae.pth --learning_rate 0.1").lr == 0.1


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--image_size 64 --v_patch_nums 1 2 4", "do not fit images of 64 px.*8 px"),
        ("--image_size 31", "multiple of 2"),
        ("--v_patch_nums 4 2", "must rise"),
        ("--mixed_precision fp8", "fp8 is not available"),
        ("--precision fp8", "fp8 is not available"),
        ("--ch 48", "multiple of 32"),
        ("--disc-num-layers 4", "too small for a discriminator"),
        ("--epochs 2 --num_epochs 3", "one setting"),
        ("--run-dir a --run_name b", "Drop --run-dir"),
        ("--save_interval often", "save_every"),
    ],
)
def test_bad_settings_are_refused(flags, phrase):
    with pytest.raises(UserError, match=phrase):
        parse(flags)
