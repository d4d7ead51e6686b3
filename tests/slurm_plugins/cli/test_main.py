"""How sfit reads its command line, and what it loads to do so."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from slurm_plugins import __version__
from slurm_plugins.cli import main
from slurm_plugins.cli.help_files import walk
from slurm_plugins.cli.options import ROLES, CommandLine
from slurm_plugins.setup.host import HostRole

ROOT = Path(__file__).parents[3]
COMMAND = re.compile(r"^def (define|run)\((parser|args)", re.MULTILINE)


def parsed(line):
    main.parser().parse(line.split(), args := CommandLine())
    return args


def in_new_python(*words, flags=()):
    """The last line of stdout names the modules that were loaded."""
    code = (
        f"import sys; sys.path.append({str(ROOT)!r}); from slurm_plugins.cli.main import main; "
        "status = main(); print(*sys.modules); sys.exit(status)"
    )
    argv = [sys.executable, *flags, "-c", code, *words]
    return subprocess.run(argv, capture_output=True, text=True)


@pytest.fixture
def no_service(tmp_path):
    """A configuration whose port nothing listens on."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        config = tmp_path / "empty.toml"
        config.write_text(f"api_port = {unused.getsockname()[1]}\nstate_dir = '{tmp_path}/kept'\n")
        yield config


def test_help_lists_each_command_once_in_its_group_with_its_whole_summary(sfit):
    paragraphs = [one.splitlines() for one in sfit("--help").stdout.split("\n\n")]
    groups = {title.rstrip(":"): lines for title, *lines in paragraphs[-len(main.GROUPS) :]}
    summaries = {one.prog: one.summary for one in walk(main.parser())}
    for title, names in main.GROUPS.items():
        listed = [line.split(maxsplit=1) for line in groups[title]]
        assert listed == [[name, summaries[f"sfit {name}"]] for name in names]
    files = (ROOT / "slurm_plugins/cli").glob("*.py")
    defined = [one.stem.rstrip("_") for one in files if COMMAND.search(one.read_text())]
    assert sorted(main.COMMANDS) == sorted(defined)


def test_all_help_is_in_whole_sentences_and_fits_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for command in walk(main.parser()):
        assert command.summary.endswith("."), command.prog
        assert [line for line in command.format_help().splitlines() if len(line) > 80] == []


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("sandbox run lab --admin -- a --json -- b", {"admin": True, "passed_on": "a --json -- b"}),
        ("sandbox run lab -- a --admin -h", {"admin": False, "passed_on": "a --admin -h"}),
        ("sandbox run lab sinfo --admin", {"admin": True, "passed_on": "sinfo"}),
        ("train --sbatch -- --hold", {"sbatch": True, "passed_on": "--hold"}),
        ("predict -J a --mem=1G a.sh --json -h", {"passed_on": "-J a --mem=1G a.sh -h"}),
        ("predict -- job.sh --json", {"json": False, "passed_on": "job.sh --json"}),
        ("stage run --in a --in=b ls --json -- c", {"in": "a b", "command": "ls --json -- c"}),
        ("install node --force login", {"force": True, "roles": "node login"}),
        ("mode --reason why off --json", {"mode": "off", "reason": "why", "json": True}),
        ("override add --reason r --no-exempt", {"exempt": False, "allow_rerun": None}),
        ("import - --json", {"path": "-", "json": True}),
    ],
)  # fmt: skip
def test_options_and_arguments_mix_and_the_rest_is_passed_on_unchanged(line, wanted):
    found = {key: getattr(parsed(line), key) for key in wanted}
    assert {k: " ".join(v) if isinstance(v, list) else v for k, v in found.items()} == wanted


def test_an_option_beats_its_variable_and_an_empty_variable_is_unset(monkeypatch):
    monkeypatch.setenv("SFIT_STATE", "/named")
    monkeypatch.setenv("SFIT_CONFIG", "")
    assert (parsed("status").state_path, parsed("status").config_path) == (Path("/named"), None)
    assert parsed("--state=/given status").state_dir == Path("/given")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "name a command; see sfit --help"),
        ("model", "name a command; see sfit model --help"),
        ("histroy", "no command 'histroy' (try history)"),
        ("history --js", "--js"),
        ("history --state x", "--state"),
        ("explain", "JOBID"),
        ("predict", "name a script"),
        ("mode on", "'on'"),
        ("override add --exempt", "--reason"),
        ("override add --reason r --pin lots", "--pin: 'lots' is not a size"),
        ("override add --reason r --exempt --expires soon", "--expires: 'soon' is not a time"),
        ("stopped --lift 0", "not a whole number above 0"),
        ("sync --since spring", "--since spring: not a time"),
        ("sandbox run lab", "name a command after --"),
        ("doctor laptop", "'laptop' is not one of controller"),
    ],
)
def test_a_mistake_gives_one_line(sfit, line, cause):
    done = sfit(*line.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


def test_version(sfit):
    assert sfit("--version").stdout == f"slurmfit {__version__}\n"


def test_help_offers_the_roles_that_install_knows():
    assert set(ROLES) == set(HostRole)


def test_an_override_may_not_have_a_size_of_zero(sfit, no_service, tmp_path):
    (tmp_path / "state").mkdir()
    assert sfit("override", "add", "--reason=r", "--pin=0").stderr.startswith("sfit: --pin: ")


def test_an_override_is_stored_with_all_its_options(sfit, no_service, tmp_path):
    (tmp_path / "state").mkdir()
    options = "--reason r --user a* --share 0.5 --floor 1G --stage-in /x --stage-in /y --no-exempt"
    sfit("override", "add", *options.split())
    (stored,) = json.loads(sfit("override", "list", "--json").stdout)
    wanted = {"user": "a*", "share": 0.5, "floor_mb": 1024, "exempt": False, "staging": "force"}
    assert stored.items() >= (wanted | {"stage_in": ["/x", "/y"]}).items()


@pytest.mark.parametrize(
    ("command", "mistake", "cause"),
    [
        ("status", "api_hots = 'ctl'", "did you mean api_host"),
        ("status", "api_host = 7", "api_host = 7"),
        ("history", "state_dir = 'here'", "must start with /"),
    ],
)
def test_a_mistake_in_the_keys_that_a_command_needs_is_named(
    sfit, no_service, command, mistake, cause
):
    no_service.write_text(f"{no_service.read_text().splitlines()[0]}\n{mistake}")
    done = sfit(command, state=None)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert cause in done.stderr


def test_a_short_command_loads_no_other_command_and_no_large_library(no_service):
    done = in_new_python("--config", no_service, "history")
    loaded = set(done.stdout.splitlines()[-1].split())
    assert done.stdout.startswith("No jobs are stored")
    assert [name for name in main.COMMANDS if f"slurm_plugins.cli.{name}" in loaded] == ["history"]
    assert not loaded & {"numpy", "pandas", "pydantic", "rich"}


@pytest.mark.slow
def test_with_the_standard_library_alone_help_and_stage_work_and_the_rest_say_why_not(tmp_path):
    assert "For admins" in in_new_python(flags=["-IS"]).stdout
    staged = in_new_python("stage", "status", "--tier", tmp_path, flags=["-IS"])
    assert staged.stdout.startswith("Nothing of yours is staged")
    refused = in_new_python("status", flags=["-IS"])
    assert (refused.returncode, "without its dependencies" in refused.stderr) == (2, True)
