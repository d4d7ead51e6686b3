"""What counts as the same called files, and which numbers are read in them."""

import math
from dataclasses import replace

import pytest

from predictor import Job
from predictor.encoders.hashed import HashedEncoder
from predictor.past.called_files import called_without_secrets, names_in, read_called
from predictor.past.similarity import profile, text_to_embed

JOB = Job(user="ann", script="python a.py", called="==> a.yaml <==\nrows: 1000\n")


def read(name, text):
    return read_called(f"==> {name} <==\n{text}\n")


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("a.yaml", "rows: 5\nseed: 1", "\ufeff# more\r\nrows:   5  # was 9\r\n\r\nseed: 12345\r\n"),
        ("a.py", '"""Old."""\nf(random_state=1)', '"""New,\n2."""\nf(random_state=99)'),
        ("a.py", "add('--seed', type=int, default=1)", "add('--seed', type=int, default=7)"),
        ("a.R", "set.seed(1)", "set.seed(2024)"),
        ("a.json", '{"seed": 1, "api_key": "abc"}', '{"seed": 2, "api_key": "xyz"}'),
        ("a.nml", "nx = 5 ! cells", "! 100 was too many\nnx = 5"),
        ("md.mdp", "nsteps = 5 ; short\ngen-seed = -1", "nsteps = 5\ngen-seed = 17"),
    ],
)
def test_comments_seeds_secrets_and_spacing_change_nothing(name, one, other):
    assert read(name, one) == read(name, other)


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("a.yaml", "dtype: float32", "dtype: float64"),
        ("a.yaml", "num_seeds: 1", "num_seeds: 100"),
        ("a.gjf", "# HF/STO-3G", "# CCSD/cc-pVTZ"),
        ("a.inp", "! HF", "! CCSD"),
    ],
)
def test_other_edits_make_other_work(name, one, other):
    assert read(name, one).digest != read(name, other).digest


@pytest.mark.parametrize(
    "million",
    ["1000000", "1e6", "1_000_000", "1.0E+06", "1.d6", "10**6", "10 ^ 6", "1000000L", '"1M"'],
)
def test_a_tenfold_size_shows_however_it_is_spelled(million):
    before, after = (read("a.in", f"rows = {rows}, k = 3").numbers for rows in (100_000, million))
    changes = sorted(new - old for old, new in zip(before, after, strict=True))
    assert changes == pytest.approx([0] * 15 + [math.log2(10)], abs=0.001)


def test_no_number_is_infinite():
    assert max(read("a.py", "a = 9e999 ** 99; b = 9e999 << 99").numbers) <= 128


def test_called_files_part_exact_history_and_leave_the_outline():
    jobs = JOB, replace(JOB, called="==> a.yaml <==\nrows: 5\n"), replace(JOB, called=None)
    profiles = list(map(profile, jobs))
    assert len({one.keys.exact for one in profiles}) == 3
    assert len({(one.keys.outline, one.script_keys) for one in profiles}) == 1


def test_what_is_stored_or_embedded_has_no_secret_and_reads_the_same():
    called = "n=1\n==> a.toml <==\npassword = 'hunter22'\nrows = 7\n\n==> b.py <==\n"
    stored = called_without_secrets(called)
    assert "hunter22" not in stored + text_to_embed(replace(JOB, called=called))
    assert "rows = 7" in text_to_embed(replace(JOB, called=called))
    assert names_in(stored) == ["-", "a.toml", "b.py"]
    assert (called_without_secrets(stored), read_called(stored)) == (stored, read_called(called))


@pytest.mark.parametrize(
    "code",
    [
        'password: str = "hunter22"',
        'api_key: str | None = "hunter22"',
        'password <- "hunter22"',
        "my $password = 'hunter22';",
        "{'password' => 'hunter22'}",
        'TOKEN = f"hunter22"',
        'secret = b"hunter22"',
        'password = """hunter22"""',
        'API_KEY = (\n"hunter22"\n)',
        'add_argument("--password", type=str, default="hunter22")',
        'os.getenv("DB_PASSWORD", "hunter22")',
        'get(url, auth=("ann", "hunter22"))',
        "password: >-\nhunter22",
        "password:\r\n  hunter22",
        "<password>hunter22</password>",
    ],
)
def test_a_secret_is_removed_however_its_language_assigns_it(code):
    stored = called_without_secrets(f"==> a <==\n{code}\nrows = 7\n")
    assert "hunter22" not in stored
    assert stored.endswith("\nrows = 7\n")
    assert called_without_secrets(stored) == stored


def test_settings_that_only_sound_like_secrets_stay():
    called = '==> a <==\ntokenizer: str = "bert"\nmax_tokens <- "4096"\ntoken:\nrows: 7\n'
    assert called_without_secrets(called) == called


def test_the_nearer_two_sizes_the_nearer_their_embeddings():
    sizes = "100000", "1e5", "150_000", "9000000"
    jobs = [replace(JOB, called=f"==> a.yaml <==\nrows: {rows}\n") for rows in sizes]
    vectors = HashedEncoder().encode(list(map(text_to_embed, jobs)))
    same, near, far = vectors[1:] @ vectors[0]
    assert same == pytest.approx(1)
    assert same > near > far
