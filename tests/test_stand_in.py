"""Every command on a stand-in for CUDA, MPS and Gaudi. `stand_in` says what that can show."""

import json
import math
import os
import re
import sys

import pytest
import stand_in
import torch
from forking import in_fork, in_forks, run_here
from PIL import Image
from stand_in import state
from store import sampling
from trainers import TRAINERS, metrics, picture_folder, same_bits, weights

from gencore import UserError
from gencore.processes import open_world
from gencore.runs import Run
from gencore.runs.checkpoints.rotation import Checkpoints
from gencore.settings import RunConfig

# So that the few steps include every kind of step.
EARLY = {"vqvae-hpu": ["--disc-start", 1, "--revive-every", 2]}
BY_NAME = {trainer.name: trainer for trainer in TRAINERS}


def on_stand_in(kind, commands, variables=()):
    """Gives each command's standard output, and the host's waits within training steps."""
    os.environ.update(variables)
    stand_in.install(kind)
    steps, waits = Run.steps, []

    def watched_steps(run):
        for number, step in enumerate(steps(run)):
            state.syncs.clear()
            yield step
            if number and step < run.config.max_steps:  # the first sets up, and the last saves
                waits.extend(state.syncs)

    Run.steps = watched_steps
    device = {False: ["--device", kind], True: []}  # an export takes none
    outputs = [run_here([*c, *device[c[0].name.endswith("export")]])[0] for c in commands]
    # The demo's weight-free image encoder, which prior trains on, computes on the host.
    return outputs, sorted(
        {w for w in waits if not re.match("copy to the host .*encoders/base", w)}
    )


def training(trainer, run_dir, *flags, steps=3):
    """Nothing is logged, drawn or saved before the last step."""
    quiet = ["--save-every", 99, "--log-every", 99, "--max-steps", steps]
    return trainer.training(run_dir, *quiet, *EARLY.get(trainer.name, ()), *flags)


def every_command(trainer, folder, *flags, steps=3):
    run_dir, has_eval = folder / "run", "eval" in trainer.verbs
    return [
        training(trainer, run_dir, "--sample-every", 99, *flags, steps=steps),
        sampling(trainer, run_dir, folder / "samples"),
        *[trainer.command("eval", run_dir, *trainer.flags("eval"), "--num", 4)] * has_eval,
    ]


def test_every_command_runs_on_cuda_and_no_step_waits(trainer, tmp_path):
    options = ["--precision", "bf16", "--accumulation", 2, "--peak-tflops", 1e-12]
    options += ["--post-hoc-ema", "--post-hoc-every", 99] * ("post-hoc-ema" in trainer.declared)
    commands = every_command(trainer, tmp_path, *options, "--ema-decay", 0.9)
    precision = "fp32" if trainer.name == "prior" else "bf16"  # prior-eval has no other
    for evaluation in commands[2:]:
        evaluation += ["--precision", precision] * (precision != "fp32")
    if f"{trainer.name}-prepare" in trainer.scripts:
        flags = [flag.replace("{run}", str(tmp_path / "run")) for flag in trainer.flags("prepare")]
        flags += ["--data", picture_folder(tmp_path / "photos", 4), "--out", tmp_path / "cache"]
        commands.append(trainer.command("prepare", *flags, "--precision", "bf16"))
        if trainer.contract.get("trains_on_prepared", True):
            cached = ["--preset", "demo", "--data", tmp_path / "cache"]
            commands.append(training(trainer, tmp_path / "cached", *cached))
    commands.append(trainer.command("export", tmp_path / "run", "--out", f"{tmp_path}/export/"))
    outputs, waits = in_fork(on_stand_in, "cuda", commands)
    assert same_bits(weights(tmp_path / "export"), weights(tmp_path / "run"))
    assert waits == []
    if "eval" in trainer.verbs:
        assert json.loads(outputs[2])["precision"] == precision
    last = metrics(tmp_path / "run")[-1]
    assert math.isfinite(last["loss"]) and last["step"] == 3
    # With a peak of one FLOP/s, that ratio is the arithmetic of a sample.
    assert last["mfu"] / last["samples_per_s"] > 1000


def test_validation_and_the_search_for_copies_run_on_cuda(trainer, tmp_path):
    data = ["--preset", "demo", "--data", picture_folder(tmp_path / "photos", 12)]
    flags = [*data, "--val-share", 0.3, "--eval-every", 99]
    scoring = [*trainer.flags("eval"), *trainer.flags("eval_on_files"), "--num", 4]
    evaluation = trainer.command("eval", tmp_path / "run", *scoring)
    commands = [training(trainer, tmp_path / "run", *flags, steps=2), evaluation]
    in_fork(on_stand_in, "cuda", commands)
    assert math.isfinite(metrics(tmp_path / "run")[-1]["val_loss"])


def test_modern_runs_on_a_budget_and_no_step_waits(trainer, tmp_path):
    flags = ["--preset", "modern", "--data", picture_folder(tmp_path / "photos", 12)]
    flags += ["--image-size", 16, "--global-batch-size", 2, "--val-share", 0, "--sample-every", 0]
    flags += ["--log-every", 999, "--save-every", 999, *trainer.tiny("modern")]
    flags += ["--augment", True] * (trainer.name in ("mdt-latent", "seqaware-ddpm"))
    commands = [
        trainer.command("train", *flags, "--run-dir", tmp_path / "run", "--max-steps", 3),
        trainer.command(
            trainer.sampler, tmp_path / "run", "--num", 1, "--out", tmp_path / "out.png"
        ),
    ]
    assert in_fork(on_stand_in, "cuda", commands)[1] == []
    plan = trainer.command("train", *flags, "--time-budget", "1m", "--dry-run")
    in_fork(on_stand_in, "cuda", [[*plan, "--run-dir", tmp_path / "planned"]])


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.projects(*BY_NAME)
def test_conditions_autoencoders_and_edits_run_and_no_step_waits(kind, tmp_path):
    vqvae, mdt, photos = BY_NAME["vqvae-hpu"], BY_NAME["mdt-latent"], tmp_path / "photos"
    data = ["--preset", "demo", "--data", picture_folder(photos, 4)]
    latents = [*data, "--codec", tmp_path / "kl", "--model.patch-size", 2, "--sample-every", 99]
    picture, mask = photos / "cats" / "0.JPG", tmp_path / "mask.png"
    Image.linear_gradient("L").resize((48, 40)).save(mask)
    edit = ["--init-image", picture, "--mask", mask, "--strength", 0.5, "--out", tmp_path / "x.png"]
    commands = [
        training(vqvae, tmp_path / "vqvae-hpu", "--continuous"),
        vqvae.command(
            "export", tmp_path / "vqvae-hpu", "--format", "diffusers", "--out", tmp_path / "kl"
        ),
        training(mdt, tmp_path / "caption", *latents, "--condition", "caption", "--no-cache"),
        mdt.command(
            "sample", tmp_path / "caption", "--prompt", "a", "--negative-prompt", "b", *edit
        ),
        training(mdt, tmp_path / "embedding", *data, "--condition", "image-embedding"),
        mdt.command("sample", tmp_path / "embedding", "--image-prompt", picture, *edit),
        mdt.command("eval", tmp_path / "embedding", "--features", "demo", "--num", 2),
    ]
    for name in ("seqaware-ddpm", "paella"):
        commands.append(training(BY_NAME[name], tmp_path / name, *data, steps=1))
        commands.append(BY_NAME[name].command("sample", tmp_path / name, *edit))
    waits = in_fork(on_stand_in, kind, commands)[1]
    assert Image.open(tmp_path / "x.png").size == (48, 40)
    assert waits == [] or kind == "mps"  # only CUDA's steps are promised not to wait


@pytest.mark.parametrize("kind", ["mps", "hpu"])
def test_every_command_runs_without_float64(trainer, kind, tmp_path):
    outputs, _ = in_fork(on_stand_in, kind, every_command(trainer, tmp_path, steps=2))
    assert metrics(tmp_path / "run")[-1]["step"] == 2 and any((tmp_path / "samples").iterdir())
    assert [json.loads(scores)["sample_count"] for scores in outputs[2:]] in ([4], [])


def test_fp16_resumes_exactly_from_the_devices_own_generator(trainer, tmp_path):
    flags = ["--precision", "fp16", "--activation-checkpointing", "--keep-last", 0]
    steps = 14 if trainer.name == "seqaware-ddpm" else 3  # its summed loss overflows at first
    command = training(trainer, tmp_path, *flags, "--save-every", steps - 1, steps=steps)
    in_fork(on_stand_in, "cuda", [command])
    steady = weights(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "checkpoints" / f"step-{steps:08d}").rename(tmp_path / "set aside")
    in_fork(on_stand_in, "cuda", [command])
    assert same_bits(weights(tmp_path), steady)


def test_two_gpus_train_alike_under_ddp_and_fsdp_in_bf16(trainer, tmp_path):
    flags = ["--precision", "bf16", "--sample-every", 99, "--sharding"]
    commands = [training(trainer, tmp_path / s, *flags, s) for s in ("ddp", "fsdp")]
    shared = {"WORLD_SIZE": "2", "GENCORE_STORE": str(tmp_path / "store")}
    ranks = [("cuda", commands, {**shared, "RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    for _, waits in in_forks(on_stand_in, *ranks):
        assert waits == []
    ddp, fsdp = (metrics(tmp_path / name)[-1]["loss"] for name in ("ddp", "fsdp"))
    assert fsdp == pytest.approx(ddp, rel=0.02)


def marks_on_gaudi(command):
    stand_in.install("hpu")
    marks = []
    sys.modules["habana_frameworks.torch.core"].mark_step = lambda: marks.append(None)
    counts = []
    for steps in (3, 6):
        run_here([*(str(word).format(steps=steps) for word in command), "--device", "hpu"])
        counts.append(len(marks))
        marks.clear()
    return counts


def test_gaudi_ends_a_graph_in_each_step_of_a_sampler(trainer, finished, tmp_path):
    if "--steps" in trainer.flags("lacks"):
        pytest.skip("it has no sampler")
    command = sampling(trainer, finished, tmp_path / "{steps}", "--steps", "{steps}")
    fewer, more = in_fork(marks_on_gaudi, command)
    assert fewer >= 3 and more >= fewer + 3


def save_text_encoder(folder):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "red": 2, "on": 3}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    fast.save_pretrained(folder)
    sizes = {"vocab_size": 4, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model("bert", **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(folder)


@pytest.mark.projects("paella")
def test_a_text_encoder_waits_only_where_transformers_reads_its_mask(tmp_path):
    save_text_encoder(tmp_path / "bert")
    flags = ["--text-encoders", tmp_path / "bert", "--text-length", 16, "--precision", "bf16"]
    _, waits = in_fork(on_stand_in, "cuda", [training(BY_NAME["paella"], tmp_path / "run", *flags)])
    assert [wait for wait in waits if "transformers/masking_utils" not in wait] == []


def refusals(kind):
    stand_in.install(kind)
    x, host = torch.ones(3, device=kind), torch.ones(3)
    assert x[1:].device.type == (x * torch.tensor(2.0)).device.type == kind and x.cpu().is_cpu
    for fault in (
        lambda: x + host,
        lambda: x.numpy(),
        lambda: torch.nn.Linear(3, 3)(x),
        lambda: host[x.long()],
        lambda: torch.rand(3, device=kind, generator=torch.Generator()),
        lambda: x.double() if kind != "cuda" else torch.cat([x, host]),
    ):
        with pytest.raises((RuntimeError, TypeError)):
            fault()
    state.syncs.clear()
    x.sum().item(), bool(x[0]), x[x > 0], x.cpu(), x.tolist(), host.to(kind)
    return len(state.syncs)


@pytest.mark.parametrize("kind", ["cuda", "mps", "hpu"])
def test_the_stand_in_refuses_what_a_device_does_and_counts_waits(kind):
    assert in_fork(refusals, kind) == 6


def cuda_settings(folder):
    stand_in.install("cuda")
    with open_world(RunConfig(device="cuda")) as world:
        assert not (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
        model = torch.nn.Linear(2, 2).to(world.device)
        checkpoints = Checkpoints(folder, world, {"model": model}, keep_last=1)
        state.syncs.clear()
        checkpoints.save(1, {})
        checkpoints.wait()
        assert [wait.split()[0] for wait in state.syncs] == ["synchronize"]

    def differentiate_pooling(**settings):
        with open_world(RunConfig(device="cuda", **settings)):
            x = torch.ones(1, 3, 3, device="cuda", requires_grad=True)
            torch.nn.functional.adaptive_avg_pool2d(x, 2).sum().backward()

    with pytest.raises(UserError, match=r"adaptive_avg_pool2d.*--no-deterministic"):
        differentiate_pooling()
    differentiate_pooling(deterministic=False, tf32=True)
    return torch.backends.cudnn.allow_tf32


def test_cuda_is_exact_unless_told_otherwise_and_a_save_waits_once(tmp_path):
    assert in_fork(cuda_settings, tmp_path)
