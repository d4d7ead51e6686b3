import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from predictor.past.script_features import read, without_secrets
from predictor.past.similarity import profile
from tests.predictor.workloads import job


@pytest.mark.parametrize(
    "edited",
    [
        "#!/bin/sh\n#SBATCH -c 2 --mem=4G\n./run",
        "#!/bin/sh\n#SBATCH --mem-per-cpu 1G\n#SBATCH -c 2\n./run\n",
        '#!/bin/sh\n#SBATCH -J "second try" -c 2\n#SBATCH --time=1:00:00 -o log\n./run',
    ],
)
def test_name_and_request_are_not_part_of_a_script(edited):
    assert read(edited).digest == read("#!/bin/sh\n#SBATCH -c 2\n./run").digest


@pytest.mark.parametrize("edited", ["#SBATCH --export=SIZE=9\n./run", "./run --mem=4G", "./run 2"])
def test_all_else_is(edited):
    assert read(edited).digest != read("./run").digest


def test_an_outline_is_the_same_in_whatever_order_a_tool_writes_its_options():
    one, other = read("run --fast --when code mtime"), read("run --when mtime code --fast")
    assert one.outline == other.outline
    assert one.digest != other.digest


def test_an_outline_masks_numbers_paths_and_samples_but_not_programs_or_flags():
    outline = read("python v1/train.py --batch 8 /data/S1_R1.fq").outline
    assert read("# again\npython v2/train.py --batch 512 b.fq c.fq").outline == outline
    assert read("python v1/evaluate.py --batch 8 /data/S1_R1.fq").outline != outline
    assert read("python v1/train.py --cache --batch 8 /data/S1_R1.fq").outline != outline


def test_numbers_that_stand_alone_are_read():
    small, large = read("run --batch=7 --lr 0.1 s1.txt"), read("run --batch=511 --lr 0.1 s99.txt")
    assert math.dist(small.numbers, large.numbers) == pytest.approx(6)


@pytest.mark.parametrize(
    ("script", "heap_mb"),
    [
        ("java -Xmx28g -jar a.jar", 28 * 1024),
        ('gatk --java-options "-Xms1g -Xmx3276M"', 3276),
        ("java -Xmx1g a; java -XX:MaxHeapSize=2147483648 b", 2048),
        ("java -Xmx${HEAP}g", 0),
    ],
)
def test_declared_heaps(script, heap_mb):
    assert read(script).heap_mb == heap_mb


@pytest.mark.parametrize(
    "names", [("align_1", "align_22"), ("A:B (liver)", "A:B (brain)"), ("x-0a1b2c3d", "x-ffee0011")]
)
def test_names_of_one_family(names):
    assert len({profile(job(name=name)).keys.family for name in names}) == 1


@given(st.lists(st.sampled_from(["#SBATCH", " -J", "\n", "9" * 30, "-Xmx", "token="]) | st.text()))
def test_any_text_reads_the_same_once_stored(pieces):
    text = "".join(pieces) + "\udc80"
    assert read(without_secrets(text)) == read(text)
