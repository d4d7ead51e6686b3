"""Saved files list in the order that an unstaged job would have left them in."""

import os
import shutil
import subprocess
import sys
import tarfile
from random import Random

import pytest

from staging.calls.needs import SHARES
from tests.staging.conftest import AS_USER, Site
from tests.staging.test_nothing_is_lost import patched
from tests.staging.trees import put, snapshot

pytestmark = pytest.mark.slow

NAMES = Random(0).sample([f"{start}{number}" for start in "abc" for number in range(20)], 60)
SIZES = [0, 3, 600, 600, 5000, 70_000, 1 << 20]
FILL = f"""import os, random, sys
chance = random.Random(0)
def write(name, mode="wb", size=None):
    with open(name, mode) as file:
        file.write(b"x" * (chance.choice({SIZES}) if size is None else size))
def fill(top, names):
    write(first := f"{{top}}/first", size=1000)
    for at, name in enumerate(f"{{top}}/{{name}}" for name in names):
        if at % 20 == 7:
            os.mkdir(name)
            fill(name, names[: len(names) // 4])
        elif at % 20 == 9:
            os.mkdir(name)
        elif at % 20 in (11, 13):
            (os.symlink if at % 20 == 11 else os.link)(first, name)
        elif at % 20 in (4, 16):
            write(f"{{name}}.part")
            write(f"{{name}}.next")
            os.rename(f"{{name}}.part", name)
        else:
            write(name)
    write(first, "ab")
fill(sys.argv[1], {NAMES})
"""
SAVE = f"rmdir {SHARES}later 2>&- || :"
SCRIPTS = {
    "an old folder": "fill old",
    "a new folder": "mkdir new; fill new",
    "a last line in an old log": "fill old; mkdir new; fill new; echo done >>old/x",
    "two new folders in turn": """mkdir p q; for n in 5 2 8 1 9 3; do
echo $n >p/m$n; head -c 1k /dev/zero | tee q/d$n >p/d$n; mkdir q/s$n; touch q/s$n/{y,x}; done""",
    "many alike": "for n in {40..1}; do head -c 1k /dev/zero >$((n * 7 % 41)); done",
    "tar": "tar xf ../../files.tar; mkdir new; tar xf ../../files.tar -C new",
    "a folder that is renamed": "mkdir part; fill part; mv part whole; mv old moved; touch moved/z",
    "a flush meanwhile": f"""mkdir part; touch part/{{e,a,d}}; {SAVE}
touch part/{{c,f}} x; mv part whole; fill whole""",
    "names that are given again": """rm old/k1; touch old/n; echo 1 >old/k1; sed -i s/o/0/ old/k2
echo 2 >old/k3; echo 1 >u; head -c 1k /dev/zero | tee v >w; sed -i s/x/y/ v; chmod 600 v""",
}
# A log goes between its data and its markers, whatever their order. So no file may look like one:
# because the job was slow to write it, or because a flush came before the job appended to it.
NO_LOGS = """from staging import background, ordering
ordering.SINGLE_WRITE_NS, background.FIRST_PAUSE_S = 10**12, 1000"""


def orders(top):
    return {os.path.relpath(folder, top): os.listdir(folder) for folder, _, _ in os.walk(top)}


@pytest.mark.parametrize(
    ("name", "tier"),
    [(name, "disk") for name in SCRIPTS] + [(name, "ram") for name in ("an old folder", "tar")],
)
def test_each_folder_lists_as_without_staging(ram, tmp_path, name, tier):
    for folder in (ram / "shared", ram / "ram", tmp_path / "disk"):
        folder.mkdir()
    site = Site(ram / "shared", (ram if tier == "ram" else tmp_path) / tier)
    put(ram, {"fill.py": FILL})
    script = f"fill() {{ {sys.executable} -IS {ram}/fill.py $1; }}; cd out; {SCRIPTS[name]}"
    if name == "tar":
        (source := ram / "source").mkdir()
        subprocess.run([sys.executable, ram / "fill.py", "."], cwd=source, check=True)
        with tarfile.open(ram / "files.tar", "w") as archive:
            for path in Random(1).sample(sorted(source.iterdir()), len(os.listdir(source))):
                archive.add(path, path.name)
        shutil.rmtree(source)
    for top in (site.out, plain := ram / "plain/out"):
        put(top, {f"old/{name}": "old" for name in ("k3", "x", "k1", "y", "k2")})
    subprocess.run([*AS_USER, "bash", "-ec", script], cwd=plain.parent, check=True)
    assert site.run(script, prefix=patched(NO_LOGS)).stderr == ""
    assert orders(site.out) == orders(plain)
    assert snapshot(site.out) == snapshot(plain)


@pytest.mark.parametrize(
    ("script", "order"),
    [
        ("touch a; data b; touch c; echo 1 >>log", "a b c log"),
        ("touch a; echo 1 >>log; touch c; data b; echo 2 >>log", "a b log c"),
        ("echo 1 >>log; echo 1 >>rows; echo 2 >>log; touch a", "rows log a"),
        (f"exec 3>>log; echo 1 >&3; {SAVE}; echo 2 >&3; touch a; echo 3 >>log", "log log a"),
    ],
)
def test_a_log_goes_after_its_data_and_before_the_markers_that_came_while_it_grew(
    site, script, order
):
    put(site.out, {"log": "0\n", "rows": "0\n"})
    telling = """import os; from staging.in_place import Update
from staging.shared_dir import SharedDir
def put(*a, put=SharedDir.put, **k):
    with a[5]: os.write(1, a[2].encode() + b" ")
    return put(*a, **k)
SharedDir.put = put
Update.run = lambda *a, run=Update.run: os.write(1, a[0].path.encode() + b" ") and run(*a)"""
    script = f"cd out; data() {{ head -c 1k /dev/zero >$1; }}; {script}"
    assert site.run(script, prefix=patched(f"{NO_LOGS}\n{telling}")).stdout.split() == order.split()
