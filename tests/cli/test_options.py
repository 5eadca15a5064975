"""No option is accepted and then lost."""

import json
import subprocess
import sys

import pytest
import typer.main
from helpers import DIGITS

import deploykit
from deploykit.cli.main import app
from deploykit.data.aliases import by_own_name
from deploykit.errors import InputError
from deploykit.workflows import paths

# Where a repeat is no fault, because every value is used.
REPEATABLE = {"--shape", "--max-shape", "--const", "--state", "--disable-pass", "--slide"}
REPEATABLE_IN = {"bench": {"--device", "--profile", "--threads"}, "deploy": {"--device", "--with"}}


def commands(group=None, above=()):
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*above, name))
        else:
            yield (*above, name), command


COMMANDS = dict(commands())


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_every_option_refuses_a_blank_and_a_second_value(words, capsys):
    def refusal(*arguments):
        with pytest.raises(SystemExit) as exited:
            COMMANDS[words].make_context("deploykit", list(arguments))
        assert exited.value.code == 2
        return capsys.readouterr().err

    for option in COMMANDS[words].params:
        first, last = option.opts[0], option.opts[-1]
        if option.secondary_opts:
            assert "are one choice" in refusal(first, option.secondary_opts[0])
        if not first.startswith("-") or option.is_flag:
            continue
        assert f"{first} is blank" in refusal(last, "")
        if first in REPEATABLE | REPEATABLE_IN.get(words[0], set()):
            assert option.multiple
        else:
            assert f"{first} takes one value" in refusal(f"{first}=1", last, "2")


def test_every_path_is_known_as_an_input_or_an_output():
    # SSH's files and a CI file are followed by themselves, and `params show` writes nothing.
    known = {*paths.INPUTS, *paths.OUTPUTS, "identity", "known_hosts", "ssh_config", "config"}
    for words, command in COMMANDS.items():
        declared = command.callback.__annotations__
        found = {name for name, kind in declared.items() if "pathlib" in str(kind)}
        assert found <= known or words == ("params", "show")
    assert "pathlib" in str(COMMANDS["run",].callback.__annotations__["outputs"])


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("verify M -p host -p armeb", "--profile takes one value"),
        ("verify M -p host --shape=x=1 --shape=x=2", "--shape is given twice for 'x'"),
        ("verify M -p host --max-shape=x=1 --max-shape=x=2", "--max-shape is given twice"),
        ("verify M -p host --const=x=a.npy --const=x=b.npy", "--const is given twice for 'x'"),
        ("verify M -p host --state=h=a --state=h=b", "--state is given twice for 'h'"),
        ("verify M -p host --identity=key", "the SSH options need a board"),
        ("verify M -p host --device=local --system-ssh", "--system-ssh has no effect"),
        ("verify M -p armeb --device=qemu --remote-folder=/a", "--remote-folder has no effect"),
        ("probe --device=exec:sh --remote-folder=/a --identity=key", "--identity has no effect"),
        ("bench M -p host --device=local --device=exec:sh --ssh-config=c", "'exec' or 'local'"),
        ("inspect M --opt-level=0", "--opt-level has no effect"),
        ("inspect M --timeout=600", "--timeout has no effect"),
        ("run b --inputs=i.npz --max-shape=x=1", "--max-shape goes with --aot"),
        ("deploy --rollback --to=a --device=local --atol=0", "--atol does not go with --rollback"),
        ("deploy --rollback --to=a --device=local --device=local", "are the same device"),
        ("ci --timeout=0", "--timeout must be a positive number"),
        ("ci --timeout=nan", "--timeout must be a positive number"),
    ],
)
def test_what_would_be_dropped_is_refused(cli, words, phrase):
    outcome = cli(*(DIGITS if word == "M" else word for word in words.split()), "--json")
    assert (outcome.status, phrase in json.loads(outcome.out)["error"]) == (2, True), outcome.err


@pytest.mark.parametrize("key", ["device", "records", "params", "tracker", "dump"])
def test_python_refuses_a_blank_too(key):
    with pytest.raises(deploykit.InputError, match=f"'{key}' is blank"):
        deploykit.verify(DIGITS, profile="host", **{key: ""})


def test_a_named_device_is_refused_for_a_key_that_it_does_not_read(cli, tmp_path):
    devices = "{here: {address: local, system_ssh: true}, other: local}"
    (tmp_path / "deploykit.yaml").write_text(f"devices: {devices}")
    outcome = cli("probe", "--device=here")
    assert (outcome.status, "'system_ssh' has no effect" in outcome.err) == (2, True)
    assert cli("probe", "--device=other").status == 0


def test_the_pytest_plugin_drops_nothing(tmp_path):
    for flags, phrase in (
        (["--deploykit-device=a", "--deploykit-device=b"], "takes one value"),
        (["--deploykit-device="], "--deploykit-device is blank"),
        (["-o", "deploykit_profiles="], "deploykit_profiles is blank"),
    ):
        words = [sys.executable, "-m", "pytest", *flags]
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, phrase in done.stderr) == (pytest.ExitCode.USAGE_ERROR, True)


def test_an_input_takes_no_value_under_each_of_its_names():
    aliases = {"serving_default_x:0": "x"}
    assert by_own_name({"serving_default_x:0": 1, "y": 2}, aliases, "--shape") == {"x": 1, "y": 2}
    with pytest.raises(InputError, match="--shape is given twice"):
        by_own_name({"serving_default_x:0": 1, "x": 2}, aliases, "--shape")
