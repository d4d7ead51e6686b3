"""The man page and the completions, in the programs that read them."""

import re
import shutil
import subprocess

import pytest

from slurm_plugins.cli.main import COMMANDS

TYPED = {
    "inst": {"install"},
    "--config a.toml expl": {"explain"},
    "model roll": {"rollback"},
    "install --dry-run con": {"controller"},
    "stage run --pref": {"--prefetch"},
    "replay --at s": {"submit", "start"},
    "sandbox run lab -- sbatch --ad": set(),
}
# What each shell offers for the words in $1, with the script in $0.
ASKING = {
    "bash": """source "$0"; COMP_WORDS=(sfit $1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _sfit
        printf '%s\\n' "${COMPREPLY[@]}" """,
    "zsh": """compadd() { shift; print -l -- ${(M)@:#$PREFIX*} }; _files() { }
        words=(sfit ${=1}); CURRENT=$#words; PREFIX=$words[-1]; () { source $1 } $0""",
    "fish": 'source $argv[1]; complete -C "sfit $argv[2]" | cut -f1',
}


def need(program):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")


def test_the_man_page_has_every_option_that_help_shows(sfit):
    need("groff")
    options = ["-man", "-ww", "-Tascii", "-P-cbou", "-rLL=300n"]
    page = subprocess.run(
        ["groff", *options], input=sfit("manual").stdout, capture_output=True, text=True
    )
    assert page.stderr == ""
    sections = dict(re.findall(r"(?ms)^   (sfit [\w -]+?)\n(.*?)(?=^ {0,3}\S)", page.stdout))
    assert {name.split()[1] for name in sections} == {*COMMANDS}
    for name, section in sections.items():
        helped = sfit(*name.split()[1:], "--help")
        assert helped.returncode == 0
        shown = re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", helped.stdout)
        assert "--help" in shown
        assert {*shown} - {*re.findall(r"--[\w-]+", section)} <= {"--help"}, name


@pytest.mark.parametrize("shell", ASKING)
def test_a_shell_completes_commands_options_and_choices(sfit, shell, tmp_path):
    need(shell)
    (tmp_path / "script").write_text(sfit("completion", shell).stdout)
    for typed, wanted in TYPED.items():
        argv = [shell, "-c", ASKING[shell], tmp_path / "script", typed]
        done = subprocess.run(argv, capture_output=True, text=True, cwd=tmp_path)
        assert ({*done.stdout.split()}, done.stderr) == (wanted, ""), typed
