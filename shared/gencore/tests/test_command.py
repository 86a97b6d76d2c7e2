import signal
import subprocess
import sys

import pytest
import torch

from gencore.command import command
from gencore.secrets import WITHHELD, without_secrets

STUCK = """
import hashlib
from gencore.command import command

@command
def main():
    print(flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)  # as a long operation of torch's

main()
"""


def test_a_signal_ends_a_command_that_is_inside_one_long_call():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", STUCK], **pipes) as process:
        try:
            process.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.send_signal(signal.SIGTERM)
            said = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 75 and "Stopped" in said and "go on" not in said


def test_a_lack_of_memory_names_the_flags_that_help(capsys):
    with pytest.raises(SystemExit, match="1"):
        command(lambda: torch.empty(2**50))()
    said = capsys.readouterr().err
    assert "--device-batch-size" in said and "--activation-checkpointing" in said
    with pytest.raises(RuntimeError, match="size"):
        command(lambda: torch.zeros(2) + torch.zeros(3))()


def test_secrets_are_taken_out_of_addresses_and_commands():
    given = {
        "https://me:abc@host/{0..1}.tar?sig=abc&x=1": "https://host/{0..1}.tar",
        "http://a/0.tar?k=abc::http://b/1.tar?k=abc": "http://a/0.tar::http://b/1.tar",
        "--data=pipe:TOKEN=abc cat 0.tar": WITHHELD,
        **{same: same for same in ("hf://datasets/a/b@v1/?.tar", "photos/why?.png")},
    }
    assert without_secrets({"all": list(given), "n": 1}) == {"all": list(given.values()), "n": 1}
