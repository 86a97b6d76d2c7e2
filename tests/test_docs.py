"""The commands in the READMEs run, those in other pages parse, and `--help` explains every flag."""

import itertools
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import tyro
from PIL import Image
from trainers import ROOT, TRAINERS, full_help, metrics, picture_folder

from gencore.runs import read_model

SCRIPTS = {script: trainer for trainer in TRAINERS for script in trainer.scripts}
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("*/*/README.md")]


def blocks(page):
    """Each shell block, as the commands of ours in it."""
    for block in re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        lines = re.split(r"\n|&&", block.replace("\\\n", " "))
        commands = (shlex.split(line.partition(" > ")[0], comments=True) for line in lines)
        commands = ([c[0].removeprefix(".venv/bin/"), *c[1:]] for c in commands if c)
        yield [command for command in commands if command[0] in (*SCRIPTS, "gencore")]


def made_tiny(command):
    """The same with the contract's small sizes, and on data the demo's download-free encoders."""
    script, *arguments = command
    if script == "gencore":
        return command
    trainer, verb = SCRIPTS[script], script.rpartition("-")[2]
    if verb == "train":
        short = ["--max-steps", 2, "--global-batch-size", 4, "--preset", "demo"]
        if "--time-budget" in arguments:
            place = arguments.index("--time-budget")
            del arguments[place : place + 2]
        if "--tokenizer" in arguments:  # it brings its own vocabulary
            short += ["--num-codebook-vectors", "None"]
        return [script, *trainer.flags("train"), *short, *arguments]
    if verb == "eval" and not Path(arguments[0]).match(f"runs/{trainer.name}"):
        return [*command, *trainer.flags("eval"), *trainer.flags("eval_on_files")]
    return [*command, *trainer.flags(verb if verb in ("eval", "prepare") else "")]


@pytest.fixture
def at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture_folder(tmp_path / "photos", 24)
    shutil.copy(tmp_path / "photos" / "cats" / "0.JPG", "photo.jpg")
    Image.linear_gradient("L").resize((48, 40)).save("mask.png")
    return tmp_path


def run_all(commands, call, home):
    for command in commands:
        output = call(made_tiny(command))
        script, first, *_ = [*command, None]
        verb = first if script == "gencore" else script.rpartition("-")[2]
        flags = dict(itertools.pairwise(command))
        out = home / flags.get("--out", "comparison.html")
        if "--dry-run" in command:
            assert re.search(r"^time .* for 2 steps", output.out, re.MULTILINE)
        elif verb == "train":
            run_dir = home / flags.get("--run-dir", f"runs/{SCRIPTS[script].name}")
            assert (
                read_model(run_dir, SCRIPTS[script].name).step == metrics(run_dir)[-1]["step"] == 2
            )
        elif verb == "eval":
            scores = json.loads(output.out)
            assert scores["step"] == 2 and scores["sample_count"] > 1 and len(scores) > 4
        elif verb == "inspect":
            assert re.search(r"\b24\b", output.out)
        elif verb == "report":
            assert all(Path(name).name in out.read_text() for name in command[2:])
        else:
            assert_holds_a_result(out)


def assert_holds_a_result(out):
    if out.is_dir():
        assert any(path.is_file() and path.stat().st_size for path in out.rglob("*"))
    elif out.suffix == ".npy":
        assert np.load(out).std() > 0
    elif out.suffix == ".png":
        assert np.asarray(Image.open(out)).std() > 0
    elif out.suffix == ".safetensors":
        assert read_model(out, None).step == 2
    else:
        assert torch.load(out, weights_only=True)


@pytest.mark.projects("prior", "mdt-latent")
def test_the_readmes_commands_run(call, at_home):
    commands = [command for block in blocks(ROOT / "README.md") for command in block]
    assert len(commands) > 6
    run_all(commands, call, at_home)
    assert (at_home / "runs" / "prior" / "report.html").exists()


@pytest.mark.parametrize("name", ["tutorial", "together"])
@pytest.mark.projects(*(trainer.name for trainer in TRAINERS))
def test_a_manuals_commands_run(name, call, at_home):
    commands = [command for block in blocks(ROOT / "docs" / f"{name}.md") for command in block]
    assert len(commands) >= 6
    run_all(commands, call, at_home)


@pytest.mark.projects("mdt-latent")
def test_the_page_on_the_loop_quotes_all_of_it():
    page = (ROOT / "docs" / "training-loop.md").read_text().partition("## Changing the")[0]
    quoted = "".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    source = (ROOT / "packages/mdt-latent/src/mdt_latent/train.py").read_text()
    loop = source[source.index("@on_every_rank") : source.index("if __name__")]
    assert quoted.split() == loop.split()


def test_a_packages_first_commands_run(trainer, call, at_home):
    commands = next(blocks(trainer.folder / "README.md"))
    assert len(commands) >= 3
    run_all(commands, call, at_home)


class Parsed(Exception):
    pass


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
@pytest.mark.projects(*(trainer.name for trainer in TRAINERS))
def test_a_pages_flags_and_links_exist(page, call, monkeypatch, tmp_path):
    def parse(*arguments, parse=tyro.cli, **options):
        parse(*arguments, **options)
        raise Parsed

    monkeypatch.setattr(tyro, "cli", parse)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").touch()
    for command in (command for block in blocks(page) for command in block):
        if "--config-dir" not in command:  # that needs the user's own tree
            with pytest.raises(Parsed):
                call([word for word in command if not word.startswith("$")])
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def unexplained(*command):
    entries = re.split(r"\n│ (?=\S)", full_help(*command))[1:]
    assert len(entries) > 2
    words = (re.split(r"\s{2,}| (?=\()|$", e.replace("│", " "), maxsplit=1) for e in entries)
    return [flag for flag, rest in words if rest.lstrip().startswith(("(default", "(required"))]


def test_help_explains_every_flag(trainer):
    assert [flag for script in trainer.scripts for flag in unexplained(script)] == []


@pytest.mark.parametrize("name", ["inspect", "report", "doctor"])
def test_gencores_help_explains_every_flag(name):
    assert unexplained("gencore", name) == []
