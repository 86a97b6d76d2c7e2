import io
import json
from dataclasses import dataclass, replace

import pytest
from toy_trainer import ToyConfig

from gencore.errors import UserError
from gencore.settings import PositiveCount, parse_flags, parse_training


def parse(*words):
    return parse_training(ToyConfig, words)


@pytest.fixture
def from_file(tmp_path):
    def read(content, *flags):
        path = tmp_path / "settings.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return parse("--config", str(path), *flags)

    return read


def test_flags_win_over_the_file_and_the_file_over_the_preset(from_file):
    config = from_file("preset: original\nlr: 0.5\nseed: 4", "--seed", "5")
    assert (config.model.width, config.lr, config.seed) == (7, 0.5, 5)


def test_data_implies_the_small_preset(from_file):
    assert (parse().preset, parse("--data", "x").lr, from_file("data: x").lr) == (
        "demo",
        0.02,
        0.02,
    )
    assert parse("--data", "x", "--preset", "original").lr == 0.03


@pytest.mark.parametrize("flags", ["--max-steps 9", "--max_steps=9", "--updates 9"])
def test_spellings_of_a_flag(flags):
    assert parse(*flags.split()).max_steps == 9


def test_spellings_of_a_key(from_file):
    for text in ("max-steps: 9\nmodel: {width: 2}", "updates: 9\nmodel.width: 2"):
        assert from_file(text) == parse("--max-steps", "9", "--model.width", "2")
    assert from_file("max_steps: 9", "--updates", "10").max_steps == 10


def test_switches(from_file):
    assert parse("--compile").compile and parse("--compile=True").compile
    assert not from_file("compile: yes", "--no-compile").compile
    assert not from_file("compile: true", "--compile", "false").compile


def test_a_preset_may_have_values_for_when_a_setting_is_set(monkeypatch, from_file):
    monkeypatch.setitem(ToyConfig.PRESETS["demo"], "when", {"init_from": {"lr": 0.5}})
    tuning = from_file("init_from: old")
    assert (parse().lr, tuning.lr, tuning.typed_keys()) == (0.01, 0.5, ["init_from"])
    assert parse("--lr", "0.01", "--init-from", "old").lr == 0.01


def test_ignored_settings_are_named(capsys):
    assert parse("--unused", "3") == parse()
    assert "without effect: unused" in capsys.readouterr().err


def test_batch_sizes_are_derived():
    assert parse("--bs", "3", "--nproc", "2", "--accumulation", "4").global_batch_size == 24
    assert parse("--nproc", "2", "--accumulation", "2").device_batch_size == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-step 3", "Did you mean --max-steps"),
        ("--width 3", "Did you mean --model.width"),
        ("--zzz", "See --help"),
        ("--max-steps 0", "max_steps.*1 or more"),
        ("--lr nan", "`lr` must be a number"),
        ("--preset big", "one of demo, small, modern, original"),
        ("--max-steps", "max_steps.*whole number"),
        ("--seed 1 2", "seed.*whole number"),
        ("photos", "belongs to no flag"),
        ("--accumulation 3", "multiple of 3"),
        ("--data=", "--data is empty"),
        ("--config nowhere.yaml", "Cannot read.*nowhere.yaml"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(UserError, match=message):
        parse(*flags.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_files_as_editors_save_them(from_file, encoding):
    text = "# réglages\r\nlr: 1e-4\r\nmax_steps: 1e3\r\nwandb_name: café\r\n"
    config = from_file(text.encode(encoding))
    assert (config.lr, config.max_steps, config.wandb_name) == (0.0001, 1000, "café")
    assert (type(config.lr), type(config.max_steps)) == (float, int)


@pytest.mark.parametrize("name", ["2024_01_05", "007", "1.10", "1e5", "no", "2024-01-05", "12:30"])
def test_a_name_that_looks_like_a_number_keeps_its_spelling(from_file, name):
    assert from_file(f"run_dir: {name}").run_dir == name


def test_no_break_spaces_from_a_web_page(from_file):
    config = from_file("lr:\xa00.5\nmodel:\n\xa0\xa0width:\xa02\nwandb_name: a\xa0b")
    assert (config.lr, config.model.width, config.wandb_name) == (0.5, 2, "a\xa0b")


def test_settings_are_printed_as_utf8_in_any_locale(monkeypatch):
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    with pytest.raises(SystemExit):
        parse("--run-dir", "café", "--print-config")
    out.flush()
    assert "run_dir: café\n".encode() in out.buffer.getvalue()


def test_json_with_tabs_and_escapes(from_file):
    text = json.dumps({"wandb_name": "é🙂", "betas": [0.5, 1e-7], "seed": 2**60 + 1}, indent="\t")
    config = from_file(text)
    assert (config.wandb_name, config.betas, config.seed) == ("é🙂", (0.5, 1e-7), 2**60 + 1)


BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 20)}]}}\n" for n in range(8)
)
BAD_FILES = {
    "misspelt": ("sed: 1", "settings.yaml: Unknown setting `sed`. Did you mean `seed`"),
    "misplaced": ("width: 1", "Did you mean `model.width`"),
    "repeated": ("lr: 1\nlr: 2", "line 2: the key 'lr' is given twice"),
    "repeated in JSON": ('{"lr": 1, "lr": 2}', "given twice"),
    "respelt": ("max-steps: 1\nmax_steps: 2", "given twice"),
    "decimal comma": ("lr: 0,5", "`lr` must be a number.*'0,5'"),
    "fraction": ("seed: 1.5", "whole number"),
    "truth": ("seed: true", "whole number"),
    "short list": ("betas: [0.5]", "a list of 2"),
    "tab": ("model:\n\twidth: 2", "spaces, not tabs"),
    "fence": ("```yaml\nlr: 1\n```", "Markdown fence"),
    "comment": ('// mine\n{"lr": 1}', "comments start with #"),
    "list": ("- 1", "key: value"),
    "binary": ("\0\1", "not valid YAML"),
    "code": ("lr: !!python/object/apply:os.getpid []", "line 1.*constructor"),
    "newer": ("versions: {format: 3}", "format 3. Upgrade"),
    "aliases": (BOMB, "past the limits"),
    "loop": ("a: &a [*a]", "past the limits"),
    "deep": ("a: " + "[" * 30 + "]" * 30, "past the limits"),
    "long": ("a: [" + "1," * 400_000 + "]", "past the limits"),
    "large": ("#" * (2**20 + 1), "over 1 MiB"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_bad_files(from_file, case):
    text, message = BAD_FILES[case]
    with pytest.raises(UserError, match=message):
        from_file(text)


def test_printed_settings_read_back_the_same(from_file, capsys):
    flags = ["--preset", "original", "--lr", "1e-7", "--wandb-name", "1e5", "--data", "é: #{0..9}"]
    flags += ["--accumulation", "2", "--run-dir", "true"]
    with pytest.raises(SystemExit) as end:
        parse(*flags, "--print-config")
    assert end.value.code == 0
    assert from_file(capsys.readouterr().out) == parse(*flags)


def test_other_commands_get_suggestions_and_ranges():
    @dataclass(frozen=True)
    class Flags:
        num_rows: PositiveCount = 1

    assert parse_flags(Flags, "toy", ["--num_rows", "3"]) == Flags(3)
    for flags, message in (("--num-row 1", "mean --num-rows"), ("--num-rows 0", "1 or more")):
        with pytest.raises(UserError, match=message):
            parse_flags(Flags, "toy", flags.split())


def test_a_value_counts_as_typed_even_if_it_is_the_default(from_file):
    assert parse().typed_keys() == []
    assert parse("--lr=0.01", "--no-compile").typed_keys() == ["compile", "lr"]
    assert parse("--updates", "6").is_typed("max_steps")
    assert from_file("model: {width: 5}").typed_keys() == ["model.width"]
    assert ToyConfig.create(model=ToyConfig().model).typed_keys() == ["model.width"]
    assert replace(parse(), lr=0.5).typed_keys() == ToyConfig(lr=0.5).typed_keys() == ["lr"]


def test_a_model_dictates_only_what_was_not_typed():
    assert parse().adopt({"model": {"width": 9}}, "old").model.width == 9
    assert parse("--model.width", "9").adopt({"model.width": 9}, "old").model.width == 9
    with pytest.raises(UserError, match=r"old has `model\.width` 9, not 5"):
        parse("--model.width", "5").adopt({"model.width": 9}, "old")


def test_a_printed_file_has_given_only_what_its_command_gave(from_file):
    command = parse("--lr", "0.5", "--model.width", "5")  # the preset's own width
    assert (
        from_file(command.to_yaml()).typed_keys() == command.typed_keys() == ["model.width", "lr"]
    )
    edited = parse().to_yaml().replace("seed: 0", "seed: 4")
    assert from_file(edited, "--lr", "0.01").typed_keys() == ["seed", "lr"]


def test_another_preset_changes_only_the_name_in_a_printed_file(from_file):
    assert from_file(parse().to_yaml(), "--preset", "original") == replace(
        parse(), preset="original"
    )


def test_of_two_names_in_a_file_of_format_1_the_edited_one_counts(from_file):
    printed = "preset: small\nlr: {}\noptim.lr: {}\nsource.reader: 2\nversions: {{format: 1}}"
    for rates, expected in {(0.02, 0.02): 0.02, (0.5, 0.02): 0.5, (0.02, 0.5): 0.5}.items():
        assert from_file(printed.format(*rates)).lr == expected
    with pytest.raises(UserError, match="one setting"):
        from_file(printed.format(0.3, 0.4))


def test_one_item_of_a_list_may_be_set(from_file):
    config = from_file("betas.0: 0.5", "--betas.1", "0.25")
    assert config.betas == (0.5, 0.25) and config.typed_keys() == ["betas"]


def test_epochs_set_the_length_unless_only_steps_are_typed(from_file):
    assert parse("--epochs", "3").with_length(20).max_steps == 6
    assert from_file("epochs: 3", "--max-steps", "50").with_length(20).max_steps == 50
    with pytest.raises(UserError, match="stream"):
        parse("--epochs", "3").with_length(None)
