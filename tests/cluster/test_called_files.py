"""sbatch reads the files that a job calls, and they reach the service and nothing else."""

import os
import re
import shlex
import time

import pytest

from predictor.past.called_files import names_in
from predictor.past.similarity import profile
from slurm_plugins.slurm.token import Token
from slurm_plugins.store.decisions import DecisionStore
from tests.cluster.harness import until

EXTRA_CONF = "AccountingStoreFlags=job_script,job_comment,job_env\nSlurmctldDebug=debug3\n"


def folder_with(cluster, files):
    """A number is the size of a file of zeros. `job.sh` gets its first line."""
    folder = cluster.home / os.urandom(4).hex()
    for name, content in {"job.sh": "", **files}.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = f"#!/bin/bash\n{content}\n" if name == "job.sh" else content
        text = "\0" * content if isinstance(content, int) else content
        path.write_text(text.replace("@HERE", str(folder)))
        path.chmod(0o755)
    return folder


def decided(cluster, folder, options="job.sh", before=""):
    """The decision for a job that is held."""
    held = f"sbatch --parsable --hold {options}"
    line = f"cd {folder}; id=$({before} {held}) && squeue -hj ${{id%;*}} -O admin_comment:200"
    decision_id = Token.find(cluster.run("bash", "-c", line)).decision_id
    store = DecisionStore(cluster.state_dir)
    time.sleep(0.06)  # as long as the service lingers, which saves a round of `until`
    return until(lambda: store.decision(decision_id))


PYTHON_PROJECT = {
    "job.sh": "cd src\nsrun python -u train.py --config=../conf/a.yaml > log.json",
    "src/train.py": "import os, model as m\nfrom lib import sizes\nopen('w.json', 'w')\n# 'c.json'",
    "src/model.py": "load('extra.toml'); self.config",
    "src/lib/__init__.py": "",
    "src/lib/sizes.py": "from . import more",
    "src/lib/more.py": "",
    "conf/a.yaml": "base: b.yml\noutput: o.yml\n",
    **dict.fromkeys(["conf/b.yml", "conf/o.yml", "src/extra.toml", "src/self.config"], ""),
    **dict.fromkeys(["src/log.json", "src/w.json", "src/c.json"], ""),
}
PYTHON_READS = "src/train.py conf/a.yaml src/model.py src/lib/__init__.py src/lib/sizes.py "
PYTHON_READS += "conf/b.yml src/extra.toml src/lib/more.py"
CREDENTIALS = {
    "job.sh": "source .env; . prod.env; . .hidden/a.sh; tool api_keys.json id.json secrets.yaml"
    " link.yaml linked/a.sh pipe.py binary.json closed/a.py tokenizer.py",
    **dict.fromkeys([".env", "prod.env", ".hidden/a.sh", "api_keys.json", "secrets.yaml"], "A=1"),
    **{"id.json": '"-----BEGIN PRIVATE KEY-----"', "binary.json": 10, "closed/a.py": ""},
    "tokenizer.py": "",
}


@pytest.mark.parametrize(
    ("files", "options", "names"),
    [
        (PYTHON_PROJECT, "job.sh", PYTHON_READS),
        (
            {"w/pkg/__main__.py": "", "w/a.R": 'source("b.R")', "w/b.R": "", "w/in.melt": ""},
            "-D w --wrap 'python -m pkg; bash -c \"Rscript a.R\" && lmp < in.melt'",
            "w/pkg/__main__.py w/a.R w/in.melt w/b.R",
        ),
        (
            {
                "job.sh": '#SBATCH --chdir=w\n. ./vars\n./run "$1" ${DECK:-none} $EXPORTED',
                "w/vars": "# it's the deck\r\nDECK=a.inp\r\n",
                "w/run": '#!/bin/sh\ncat <<END\nit\'s\nEND\npython "$(dirname $0)/$1.py"; ./run',
                **dict.fromkeys(["w/a.inp", "w/first.py", "w/e.json"], ""),
            },
            "--export=NONE,EXPORTED=e.json job.sh first",
            "w/vars w/run w/first.py w/a.inp w/e.json",
        ),
        ({"job.sh": "python 'a b.py'", "a b.py": ""}, "< job.sh", "'a b.py'"),
        ({"job.sh": "#SFIT script-only\npython a.py", "a.py": ""}, "job.sh", ""),
        ({"job.sh": "python a.py", "a.py": ""}, "--export=ALL,SFIT=off job.sh", ""),
    ],
    ids=["python", "wrap", "shell", "stdin", "script-only", "off"],
)
def test_the_files_that_a_job_calls_are_read(cluster, files, options, names):
    job = decided(cluster, folder_with(cluster, files), options).job
    assert sorted(names_in(job.called)) == sorted(shlex.split(names))


def test_credentials_pipes_and_what_its_user_may_not_read_are_not_read(cluster):
    folder = folder_with(cluster, CREDENTIALS)
    (folder / "link.yaml").symlink_to(".env")
    (folder / "linked").symlink_to(".hidden")
    (folder / "closed").chmod(0o700)
    os.mkfifo(folder / "pipe.py")
    assert names_in(decided(cluster, folder).job.called) == ["tokenizer.py"]


def test_a_script_that_takes_too_long_to_go_through_costs_no_cpu_while_sbatch_waits(cluster):
    slow = "x $(tail -n 1 list.txt)\n" * 20_000
    files = {"job.sh": "#SBATCH -a 1\n. ./b.sh", "b.sh": slow, "list.txt": "\n" * 1_000_000}
    folder = folder_with(cluster, files)
    line = f"""cd {folder}; read < <(exec sbatch --hold --wait job.sh) || exit
        timeout 5 sh -c "while ls /proc/$!/task | sed 1d | grep -q .; do sleep 0.1; done"
        echo $?; kill $!"""
    assert cluster.run("bash", "-c", line) == "0"


def test_a_large_project_stays_within_the_limits_and_keeps_its_settings(cluster):
    modules = {f"m{n}.py": "size = 1000\n" * 5000 for n in range(40)}
    main = f"import {', '.join(name[:-3] for name in modules)}\nload('a.json')"
    folder = folder_with(
        cluster, {"job.sh": "python a.py", "a.py": main, "a.json": "{}", **modules}
    )
    called = decided(cluster, folder).job.called
    assert len(names_in(called)) == 13
    assert "a.json" in names_in(called)
    assert len(called) <= 13 * 4000


@pytest.mark.parametrize("separator", ["\n", " "], ids=["lines", "one line"])
def test_a_tenfold_size_in_the_middle_of_a_long_file_is_seen(cluster, separator):
    def numbers(rows):
        entries = [f'"option_{n}": {n % 90},' for n in range(6000)]
        entries.insert(3000, f'"rows": {rows},')
        files = {"job.sh": "tool a.json", "a.json": separator.join(entries)}
        return profile(decided(cluster, folder_with(cluster, files)).job).numbers

    assert sum(numbers("1e6")) - sum(numbers("100000")) == pytest.approx(3.32, abs=0.01)


def test_a_comment_and_a_seed_keep_the_history_and_a_tenfold_size_is_seen_at_once(cluster):
    folder = folder_with(cluster, {"job.sh": ". @HERE/a.sh; hog $MB 1", "a.sh": "MB=40\nseed=1\n"})
    options = "--mem=2000", folder / "job.sh"
    cluster.teach(options)
    (folder / "a.sh").write_text("# tried again\nMB=40  # as before\nseed=77777\n")
    lines = cluster.run("sfit", "predict", *options)
    assert "3 steady runs of this script" in lines
    assert f"Read:    {folder.name}/a.sh " in lines
    (folder / "a.sh").write_text("MB=400\nseed=1\n")
    assert cluster.predict(*options)["given_mb"] > 400


def test_the_text_is_in_the_history_less_its_secrets_and_nowhere_else(cluster):
    mark = f"mark{os.urandom(4).hex()}"
    files = {"job.sh": "/usr/bin/env; : a.yaml", "a.yaml": f"name: {mark}\npassword: hunter22\n"}
    folder = folder_with(cluster, files)
    options = "-D", folder, "-o", "../slurm-%j.out", folder / "job.sh"
    cluster.sbatch("--hold", "-n1", ":", "-n1", "--wrap", f": {folder}/a.yaml")
    for job_id in [cluster.sbatch(f"--export={kind}", *options) for kind in ("ALL", "NONE")]:
        (job,) = cluster.learned(job_id)
        assert job["called"].endswith(f"/a.yaml <==\nname: {mark}\npassword: REDACTED\n")
        stored = cluster.root("sacct", "--env-vars", "-j", job_id)
        assert "SLURM_SUBMIT_DIR" in stored
        assert mark not in stored + cluster.root("scontrol", "-d", "show", "job", job_id)
        assert "SLURM_SUBMIT_DIR" in cluster.output(job_id)
        assert not re.search("SFIT_(CALLED|INPUT|TERMINAL|DEADLINE)", cluster.output(job_id))
    places = [cluster.folder / name for name in ("home", "log", "state", "spool", "slurmfit")]
    found = cluster.call("grep", "-rlsD", "skip", mark, *places, user="root").stdout.split()
    assert {os.path.dirname(path) for path in found} == {str(folder), str(cluster.state_dir)}


SAMPLES = {"d/a.fq": 100, "d/b.fq": 2000, "d/c.fq": 30, "list.txt": "d/a.fq\r\nd/b.fq\r\nd/c.fq"}
SAMPLES["table.csv"] = "id,name\n1,a\n2,b\n3,c\n"
PICKS = [
    'F=$(sed -n "${SLURM_ARRAY_TASK_ID}p" list.txt); tool "$F"',
    "tool `head -n $SLURM_ARRAY_TASK_ID list.txt | tail -1`",
    'tool $(awk "NR==$SLURM_ARRAY_TASK_ID" list.txt)',
    "S=$(awk -F, -v i=$SLURM_ARRAY_TASK_ID '$1==i {print $2}' table.csv); tool d/${S}.fq",
    'S=$(sed "$((SLURM_ARRAY_TASK_ID + 1))q;d" table.csv | cut -d, -f2); tool d/$S.fq',
    'FILES=(d/*.fq); tool "${FILES[$SLURM_ARRAY_TASK_ID-1]}"',
    "mapfile -t F < list.txt; N=$(basename ${F[SLURM_ARRAY_TASK_ID - 1]} .fq); tool d/$N.fq",
    "IFS=, read -r ID S < <(tail -n +2 table.csv | sed -n ${SLURM_ARRAY_TASK_ID}p); tool d/$S.fq",
]


@pytest.mark.parametrize("pick", PICKS)
def test_each_task_of_an_array_gets_the_size_of_the_input_that_it_picks(cluster, pick):
    folder = folder_with(cluster, {**SAMPLES, "job.sh": f"#SBATCH -a 1-3%2\n{pick}"})
    decision = decided(cluster, folder)
    assert (decision.job.input_bytes, decision.task_inputs) == (2000, "1:100 2:2000 3:30")
    assert decision.job.called is None


def test_a_task_is_stored_with_its_own_input(cluster):
    folder = folder_with(cluster, {**SAMPLES, "job.sh": PICKS[0].replace("tool", ":")})
    job_id = cluster.sbatch("--array=1,3", "-D", folder, "-o", "/dev/null", folder / "job.sh")
    sizes = [cluster.learned(f"{job_id}_{task}")[0]["input_bytes"] for task in (1, 3)]
    assert sizes == [100, 30]


# The lines of Nextflow's wrapper that matter here, in our own words.
WRAPPER = """#!/bin/bash
#SBATCH -J nf-QC:STEP2_(s1)
#SBATCH -o @HERE/.command.log
NXF_CHDIR=@HERE
nxf_launch() {
    singularity exec @HERE/tools.img /bin/bash -c "cd $PWD; /bin/bash -ue @HERE/.command.sh"
}
nxf_stage() {
    ln -sfn @HERE/far/s\\ 1.fq s.fq
}
nxf_main() {
    export PATH="$PATH:@HERE/bin"
    nxf_stage; (set -o pipefail; (nxf_launch | tee .command.out) 3>&1 1>&2) &
}
"""


def test_a_nextflow_task_is_known_by_its_process_its_script_and_its_staged_inputs(cluster):
    script = "#!/bin/bash -ue\ncount.py --k 31 s.fq\n"
    files = {".command.run": WRAPPER, ".command.sh": script, "bin/count.py": ""}
    files |= {"far/s 1.fq": 5000, "tools.img": 900_000}
    first, second = (
        decided(cluster, folder_with(cluster, files), ".command.run").job for _ in "12"
    )
    assert (first.task, first.input_bytes) == ("nf-QC:STEP2_(s1)", 5000 + len(script))
    assert names_in(first.called) == [".command.sh", "bin/count.py"]
    assert profile(first).keys == profile(second).keys


def test_a_site_can_turn_it_off(cluster):
    plugstack = cluster.folder / "etc/plugstack.conf"
    before = plugstack.read_text()
    plugstack.write_text(f"{before.rstrip()} called=no\n")
    try:
        job = decided(cluster, folder_with(cluster, {"job.sh": "python a.py", "a.py": "1"})).job
    finally:
        plugstack.write_text(before)
    assert (job.called, job.input_bytes) == (None, 1)


@pytest.mark.parametrize("line", ["JobSubmitPlugins=throttle", "PrEpParameters=other"])
def test_nothing_is_read_unless_slurm_conf_says_that_our_hook_takes_the_text(cluster, line):
    folder = folder_with(cluster, {"job.sh": "python a.py", "a.py": "1"})
    conf = (cluster.folder / "etc/slurm.conf").read_text()
    (folder / "slurm.conf").write_text(f"{conf}\n{line}\n")
    assert decided(cluster, folder, before=f"SLURM_CONF={folder}/slurm.conf").job.called is None


@pytest.mark.parametrize(
    ("before", "option"),
    [("", "-HMsandbox"), ("env $(seq -f V%g=1 2000) SLURM_CLUSTERS=sandbox", "")],
    ids=["after a letter", "in a large environment"],
)
def test_nothing_is_read_for_a_job_that_may_go_to_another_cluster(cluster, before, option):
    folder = folder_with(cluster, {"job.sh": "python a.py", "a.py": "1"})
    assert decided(cluster, folder, f"{option} job.sh", before).job.called is None


def test_a_script_that_only_mentions_sbatch_may_be_cut(cluster):
    folder = folder_with(cluster, {"job.sh": "echo 'Usage: sbatch job.sh'"})
    assert decided(cluster, folder).reason is None
