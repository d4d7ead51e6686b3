import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from predictor.encoders import load_encoder
from predictor.encoders.hashed import DIMENSIONS

ENCODER = load_encoder("hashed")


@given(st.lists(st.text()))
def test_any_scripts_give_a_unit_row_each(scripts):
    vectors = ENCODER.encode(scripts)
    assert (vectors.shape, vectors.dtype) == ((len(scripts), DIMENSIONS), np.float32)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)


def test_commands_count_for_more_than_a_shared_header():
    header = "".join(f"#SBATCH --option{i}\nmodule load library{i}\n" for i in range(40))
    align, sibling, train = ENCODER.encode(
        [
            header + "bwa mem -t 8 ref.fa liver.fq | samtools sort",
            "bwa mem -t 8 ref.fa kidney.fq | samtools sort",
            header + "python train.py --epochs 3",
        ]
    )
    assert align @ sibling > 0.7
    assert align @ train < 0.3


def test_another_process_gets_the_same_vector_without_importing_torch():
    program = """if True:
        import sys
        from predictor.encoders import load_encoder
        sys.stdout.buffer.write(load_encoder("hashed").encode(["bwa mem ref.fa"]).tobytes())
        assert "torch" not in sys.modules
    """
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment)
    assert output == ENCODER.encode(["bwa mem ref.fa"]).tobytes()
