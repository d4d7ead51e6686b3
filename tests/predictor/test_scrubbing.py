"""Fake tokens are joined from parts here, so that secret scanners stay quiet."""

import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from predictor.scrubbing import REDACTED, scrub

TRACES = Path(__file__).parents[3] / "shared" / "traces"
RANDOM = "q7Zx" * 9
PEM_START, PEM_END = (f"-----{edge} RSA PRIVATE" + " KEY-----" for edge in ("BEGIN", "END"))

# `@@` stands for the secret, and all else must stay.
PLACES = [
    "export DB_PASSWORD=@@; python load.py",
    "PGPASSWORD='@@' psql -c 'select 1'",
    'HF_TOKEN="@@" python train.py --batch 8',
    "AWS_SECRET_ACCESS_KEY=@@ aws s3 sync a b",
    "SECRET_KEY_BASE=@@",
    "MYSQL_PWD=@@",
    "PASS=@@",
    "SSHPASS=@@ sshpass -e ssh host",
    "setenv FTP_PASS @@",
    "aws configure set aws_secret_access_key @@",
    "#SBATCH --export=ALL,WANDB_API_KEY=@@",
    "# the old password: @@",
    'T="${HF_TOKEN:-@@}"',
    "train --api-key @@ --epochs 3",
    "train --hub_token=@@ --epochs 3",
    "train --password \\\n    @@ --epochs 3",
    'run(["train", "--token", "@@"])',
    'os.environ["OPENAI_API_KEY"] = "@@"',
    "login(token='@@')",
    '{"clientSecret": "@@", "batch": 8}',
    'curl -d "{\\"password\\": \\"@@\\"}" host',
    "db:\n  password: @@\n  pool: 4",
    "java -Dspring.datasource.password=@@ -Xmx8g",
    "git clone https://ada:@@@example.org/repo.git",
    "redis://:@@@example.org:6379",
    "wget 'https://example.org/a.bam?X-Amz-Expires=60&X-Amz-Signature=@@&v=2'",
    "azcopy cp 'https://example.org/a?sp=r&sig=@@' .",
    "wget https://example.org/a?access_token=@@&page=2",
    'curl -H "Authorization: Bearer @@" example.org',
    "curl -H 'authorization: Basic @@' example.org",
    "curl -H 'X-Api-Key: @@' example.org",
    "curl -H 'Cookie: @@' example.org",
    "curl -u ada:@@ example.org",
    "curl 'example.org?a=1&b=2' \\\n  -sSu ada:@@",
    'curl --user "@@" example.org',
    "lftp -u ada,@@ example.org",
    "mysql -h db -P3306 -p@@ genes",
    "mysqldump -u ada -p'@@' genes",
    "sshpass -p @@ scp -p a host:",
    "docker login -u ada -p @@ example.org",
    "wandb login @@",
    "wandb login --relogin --host https://example.org @@ && python train.py",
    "wandb.login(key='@@')",
    "İ ß 🙂 password=@@ \udcff",
]
TOKENS = [
    "hf" + "_" + RANDOM,
    "ghp" + "_" + RANDOM,
    "github" + "_pat_" + RANDOM,
    "glpat" + "-" + RANDOM,
    "sk" + "-" + RANDOM,
    "sk" + "-ant-api03-" + RANDOM,
    "xoxb" + "-1234-" + RANDOM,
    "AKIA" + "Q7ZX" * 4,
    "AIza" + RANDOM,
    ".".join(["eyJ" + RANDOM] * 3),
]
HARMLESS = [
    "generate --max_tokens 4096 --max-new-token 512 --tokenizer bert --token_budget 9000",
    "train --eos_token '</s>' --pad_token=PAD --use_auth_token True --token 512",
    "sort --key=2 -k3,3n --key 2,2n big.tsv",
    "integrate --batch_key sample1A_of_the_cohort --key=/keys/a1b2c3d4e5f6a7b8c9",
    "STAR --twopassMode Basic; ffmpeg -pass 2; filter --high_pass=0.1 --pass first",
    'train --token $HF_TOKEN --password "${DB_PASSWORD}" --api-key="$(cat ~/.key)"',
    'export HF_TOKEN=${HF_TOKEN:-} A="${API_KEY:?is not set}"',
    'curl -H "Authorization: Bearer $TOKEN" -u "$USER:$PASS" https://ada:$PASS@example.org',
    'login(token=os.environ["HF_TOKEN"])',
    "restic --password-file secrets/restic.txt --no-password input.txt",
    "singularity exec --pwd /work -B $PWD:/data -B /etc/passwd:/etc/passwd a.sif run -p 8",
    "cd /work/3f/9e746f19f56d3f44c3c8ffc6313118/" + "0123456789abcdef" * 4,
    "apptainer run docker://example.org/tool@sha256:" + "0123456789abcdef" * 4,
    "mysql -P3306 -p genes; mkdir -p out",
    "wandb login --relogin > log; python train.py",
    "run task-classification-large-batch-0001 /data/asiapacificcountries",
    "# a token is a piece of a word, and the password is in a file",
]


@pytest.mark.parametrize("place", PLACES)
def test_a_secret_goes_and_its_surroundings_stay(place):
    assert scrub(place.replace("@@", "hunter2", 1)) == place.replace("@@", REDACTED, 1)


@pytest.mark.parametrize("token", TOKENS, ids=lambda token: token[:6])
def test_a_well_known_token_goes_wherever_it_stands(token):
    assert scrub(f"python run.py {token} 64") == f"python run.py {REDACTED} 64"


@pytest.mark.parametrize("text", HARMLESS)
def test_what_is_no_secret_stays(text):
    assert scrub(text) == text


@pytest.mark.parametrize(
    "value", ['"two words; & more"', r'"a\"b"', "'$ecret1'", r"a\&b", '"a"b', "x" * 5000], ids=len
)
def test_an_awkward_value_goes_whole(value):
    scrubbed = scrub(f"run --password={value} --batch 8")
    assert scrubbed.replace('"', "").replace("'", "") == f"run --password={REDACTED} --batch 8"


def test_a_doubtful_name_counts_with_a_random_value():
    assert scrub(f"run --key {RANDOM}") == f"run --key {REDACTED}"


def test_a_password_in_a_url_may_hold_an_at_sign():
    assert scrub("ftp://ada:a@b@example.org/x") == f"ftp://ada:{REDACTED}@example.org/x"


@pytest.mark.parametrize(
    "block",
    [
        f"cat > id <<EOF\n{PEM_START}\nProc-Type: 4,ENCRYPTED\n\n{RANDOM}\n{PEM_END}\nEOF",
        f'SSH_PRIVATE_KEY="{PEM_START}\n{RANDOM}\n{RANDOM}\n{PEM_END}"',
        f'{{"pem": "{PEM_START}\\n{RANDOM}\\n{PEM_END}\\n"}}',
        f'echo "{PEM_START}" > id\necho "{RANDOM}" >> id\necho "{PEM_END}" >> id',
        f'echo "{PEM_START}\n{RANDOM}\n{RANDOM}"',
    ],
    ids=["heredoc", "variable", "json", "line by line", "no end"],
)
def test_a_pem_block_goes(block):
    scrubbed = scrub(f"{block}\nbwa mem ref.fa")
    assert RANDOM[:4] not in scrubbed
    assert scrubbed.endswith("\nbwa mem ref.fa")


FRAGMENTS = [
    *(part for place in PLACES for part in place.split("@@")),
    *TOKENS,
    *"\"'\\$=:@ \n;",
    *(PEM_START, PEM_END, REDACTED, RANDOM),
]


@pytest.mark.slow
@settings(max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3)).map("".join))
def test_scrubbing_twice_is_scrubbing_once(text):
    scrubbed = scrub(text)
    assert scrub(scrubbed) == scrubbed


@pytest.mark.parametrize(
    "unit", ["key='", "key=", "key", "://a:", "curl -u ", "mysql ", "eyJ", " ", "\\", PEM_START]
)
def test_a_secret_is_found_after_64_kib_of_near_misses(unit):
    scrubbed = scrub("bwa mem; " + unit * (65536 // len(unit)) + "\n; TOKEN=hunter2")
    assert scrubbed.startswith("bwa mem; ")
    assert scrubbed.endswith(REDACTED)
    assert "hunter2" not in scrubbed


@pytest.mark.slow
@pytest.mark.skipif(not TRACES.is_dir(), reason="needs the public traces")
def test_no_script_in_the_public_traces_is_changed():
    scripts = set()
    for path in TRACES.glob("*.jsonl.gz"):
        with gzip.open(path) as lines:
            scripts.update(json.loads(line)["script"] or "" for line in lines)
    assert len(scripts) > 1000
    assert [script for script in scripts if scrub(script) != script] == []
