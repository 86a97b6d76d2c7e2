"""Presets, files and flags, and what happens to bad ones."""

import re

import pytest
import yaml
from trainers import ENV, TRAINERS, picture_folder, refused, run, same_bits, snapshot, weights

COMMON_FLAGS = """preset config data run-dir max-steps global-batch-size save-every log-every
keep-last seed device precision compile nproc workers wandb-project init-from print-config"""


def printed(trainer, *flags):
    return yaml.safe_load(run(trainer.command("train", *flags, "--print-config")).stdout)


def test_help_needs_no_heavy_import(trainer):
    for script in trainer.scripts:
        command = trainer.command(script.removeprefix(f"{trainer.name}-"), "--help")
        result = run(command, env={**ENV, "PYTHONPROFILEIMPORTTIME": "1"})
        imported = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
        assert "tyro" in imported
        assert not imported & {"torch", "wandb", "transformers", "hydra", "habana_frameworks"}
        assert script in result.stdout


def test_help_lists_the_common_flags(trainer):
    text = run(trainer.command("train", "--help")).stdout
    assert [flag for flag in COMMON_FLAGS.split() if f"--{flag}" not in text] == []


def test_help_is_short_and_true(trainer, call):
    text, whole = (call(trainer.command("train", flag)).out for flag in ("--help", "--help-all"))
    assert len(text.splitlines()) <= 70 < len(whole.splitlines())
    examples = re.findall(rf"^  {trainer.name}-train (.*)", text, re.MULTILINE)
    assert len(examples) == 2
    for example in examples:
        call(trainer.command("train", *example.split(), "--print-config"))
    for flag in set(re.findall(r"^  (--[\w.-]+)", text, re.MULTILINE)) - {"--help-all"}:
        assert f"flag {flag}." not in call(trainer.command("train", f"{flag}=", "--zz"), 2).err


def test_only_close_flags_and_synonyms_are_suggested(trainer, call):
    wanted = {"--max-train-steps": "--max-steps", "--resolution": "--image-size", "--sed": "--seed"}
    for flag, ours in (wanted | {"--colour": None, "--verbosity": None, "--speedup": None}).items():
        said = call(trainer.command("train", flag, 1), status=2).err
        assert (f"Did you mean {ours}?" if ours else "See --help-all") in said


def test_the_default_preset_follows_the_data(trainer):
    demo = printed(trainer)
    assert (demo["preset"], demo["run_dir"]) == ("demo", f"runs/{trainer.name}")
    assert printed(trainer, "--data", "photos")["preset"] == "small"
    assert [
        printed(trainer, "--preset", name)["preset"] for name in trainer.presets
    ] == trainer.presets


def test_flags_beat_the_file_and_the_file_beats_the_preset(trainer, tmp_path):
    file = tmp_path / "my settings.yaml"
    file.write_bytes(b"\xef\xbb\xbfmax-steps: 1e3\r\nseed: 5\r\nlog_every: 3\r\n")
    settings = printed(trainer, "--seed", 6, "--config", file, "--save_every", 7)
    expected = {"max_steps": 1000, "log_every": 3, "seed": 6, "save_every": 7}
    assert {key: settings[key] for key in expected} == expected


def test_printed_settings_read_back_unchanged(trainer, call, tmp_path):
    for preset in trainer.presets:
        first = call(trainer.command("train", "--preset", preset, "--print-config")).out
        (tmp_path / "config.yaml").write_text(first)
        again = trainer.command("train", "--config", tmp_path / "config.yaml", "--print-config")
        assert call(again).out == first


@pytest.mark.parametrize(
    ("trainer", "preset"),
    [pytest.param(t, name, id=f"{t.name}-{name}") for t in TRAINERS for name in t.presets],
)
def test_printed_settings_train_what_the_command_trains(trainer, preset, call, tmp_path):
    data = ["--data", picture_folder(tmp_path / "photos", 12)] * (preset != "demo")
    flags = ["--preset", preset, *data, *trainer.tiny(preset), "--device", "cpu", "--workers", 0]
    flags += ["--max-steps", 3, "--global-batch-size", 4, "--sample-every", 0]
    (tmp_path / "printed.yaml").write_text(
        call(trainer.command("train", *flags, "--print-config")).out
    )
    for name, given in (("typed", flags), ("read", ["--config", tmp_path / "printed.yaml"])):
        call(trainer.command("train", *given, "--run-dir", tmp_path / name))
    assert same_bits(weights(tmp_path / "read"), weights(tmp_path / "typed"))


def test_bad_settings_are_refused(trainer, tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("keep_lasst: 2\n")
    for flags, phrases in [
        (["--max-stepz", 3], ["--max-stepz", "--max-steps"]),
        (["--config", file], [file, "keep_lasst", "keep_last"]),
        (["--config", tmp_path / "absent.yaml"], ["absent.yaml"]),
        (["--max-steps", 0], ["max_steps", "1 or more"]),
        (["--preset", "huge"], ["huge", "small"]),
    ]:
        refused(trainer.command("train", *flags), *phrases, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("nproc", [1, 2])
def test_missing_data_is_refused(trainer, nproc, tmp_path):
    data = tmp_path / "no such folder"
    refused(trainer.training(tmp_path / "run", "--data", data, "--nproc", nproc), data)
    assert not (tmp_path / "run").exists()


def test_an_empty_folder_is_refused(trainer, tmp_path):
    (tmp_path / "empty").mkdir()
    refused(trainer.training(tmp_path / "run", "--data", tmp_path / "empty"), tmp_path / "empty")


def test_a_model_that_cannot_be_had_is_refused(trainer, tmp_path):
    flags = trainer.flags("download")
    refused(trainer.training(tmp_path / "run", *flags), "nobody/nothing")


def test_gaudi_without_its_plugin_is_refused(trainer, tmp_path):
    refused(trainer.training(tmp_path / "run", "--device", "hpu"), "habana-torch-plugin")


def test_a_changed_model_is_refused_and_nothing_is_touched(trainer, finished):
    before = snapshot(finished)
    flag, *values = trainer.flags("other_model")
    key = flag.removeprefix("--").replace("-", "_")
    refused(trainer.training(finished, flag, *values, "--seed", 99), key, "seed", "--run-dir")
    assert snapshot(finished) == before


def test_sizes_past_their_limits_are_refused_by_name(trainer, call, tmp_path):
    flags = ["--image-size", "--global-batch-size", "--nproc", "--workers", "--val-samples"]
    for flag in [*flags, trainer.flags("other_model")[0]]:
        said = call(trainer.training(tmp_path / "run", flag, 10**8), status=2).err
        assert flag[2:].replace("-", "_") in said and "at most" in said
    assert not (tmp_path / "run").exists()
