"""Reading slurm.conf as Slurm does, and edits to it that can be undone to the byte."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_plugins.errors import SfitError
from slurm_plugins.setup import marks
from slurm_plugins.slurm.conf_files import Controller, SlurmConf, spank_lines

PATH = Path("/etc/slurm/slurm.conf")
LINES = [
    "",
    "# JobFileAppend=0",
    "JobFileAppend=0",
    "  jobfileappend = 0  # caf\udce9",
    'JobSubmitPlugins="throttle" JobFileAppend=0',
    "JobSubmitPlugins=throttle,\\\npartition",
    "NodeName=n[1-4] \\\n  CPUs=8",
    "ResvEpilog=/etc/slurm/resv",
    "partitionname=DEFAULT \\\n  QOS=short",
]


def conf_of(text):
    return SlurmConf(PATH, {PATH: text})


@given(st.lists(st.sampled_from(LINES)), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_an_edit_counts_and_its_undoing_gives_every_byte_back(lines, end, is_ended):
    before = conf_of(("\n".join(lines) + "\n" * is_ended).replace("\n", end))
    wanted = {"JobSubmitPlugins": "throttle,lua", "JobFileAppend": "1", "Epilog": "/opt/epilog"}
    after = marks.with_first(before, "PartitionName", "PartitionName=ours")
    for key, value in wanted.items():
        after = marks.with_set(after, key, value)
    assert {key: after.value(key) for key in wanted} == wanted
    assert all(after.values(key) == before.values(key) for key in ("ResvEpilog", "CPUs"))
    assert after.values("PartitionName") == ["ours", *before.values("PartitionName")]
    assert marks.without_ours(after) == before


def test_the_line_that_counts_is_edited_in_the_file_that_holds_it(tmp_path):
    (tmp_path / "slurm.conf").write_text("ClusterName=Lab\nEpilog=/old\ninclude %c.conf\n")
    (tmp_path / "lab.conf").write_text(f"Include {tmp_path}/hooks.conf # the hooks\n")
    (tmp_path / "hooks.conf").write_text("Epilog=/new\n")
    before = SlurmConf.read(tmp_path / "slurm.conf")
    after = marks.with_set(before, "Epilog", "/ours")
    assert before.value("Epilog") == "/new"
    assert dict(after.texts.items() - before.texts.items()) == {
        tmp_path / "hooks.conf": "#before slurmfit: Epilog=/new\nEpilog=/ours  # by slurmfit\n"
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [("Include slurm.conf", "includes itself"), ("Include gone.conf", "gone.conf: No such file")],
)
def test_a_bad_include_is_named(tmp_path, text, cause):
    (tmp_path / "slurm.conf").write_text(text)
    with pytest.raises(SfitError, match=cause):
        SlurmConf.read(tmp_path / "slurm.conf").value("Epilog")


@pytest.mark.parametrize(
    "text",
    [
        "SlurmctldHost=one(10.0.0.1)\nSlurmctldHost=two",
        "ControlMachine=one\nControlAddr=10.0.0.1\nBackupController=two",
    ],
)
def test_controllers_are_found_in_either_syntax(text):
    assert conf_of(text).controllers == [Controller("one", "10.0.0.1"), Controller("two", "two")]


def test_plugstack_is_read_through_its_globs(tmp_path):
    (tmp_path / "plugstack.conf").write_text("include more/*.conf\n#optional off.so\nrequired z.so")
    (tmp_path / "more").mkdir()
    (tmp_path / "more/a.conf").write_text("optional a.so x=1 # why\n")
    lines = spank_lines(tmp_path / "plugstack.conf")
    assert [line.text for line in lines] == ["optional a.so x=1", "required z.so"]
