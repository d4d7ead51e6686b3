from itertools import product
from string import ascii_lowercase

from hypothesis import given
from hypothesis import strategies as st

from predictor.encoders.chunking import MAX_CHUNKS, chunks


def test_boilerplate_goes_and_commands_stay():
    script = """#!/bin/bash
        #SBATCH --mem=64G
        set -euo pipefail
        module load bwa
        export PATH=/opt/bin:$PATH
        echo "started"
        cd /data && bwa mem \\
            -t 8 /work/9e746f19f56d3f44c3c8ffc6313118/ref.fa
        echo 2^99999 | bc
        cat <<-END_VERSIONS > versions.yml
            bwa: 0.7
        END_VERSIONS
    """
    assert chunks(script, 500) == ["cd /data && bwa mem -t 8 /work//ref.fa\necho 2^99999 | bc"]


def test_a_script_of_boilerplate_alone_is_kept():
    assert chunks("module load gromacs", 500)[0].split() == ["module", "load", "gromacs"]


def test_a_script_that_fits_is_covered_word_for_word():
    words = [f"word{i}" for i in range(150)]
    assert " ".join(chunks(" ".join(words), 100)).split() == words


def test_one_command_among_thousands_of_repeats_is_read():
    lines = [f"gzip sample_{i}.fastq" for i in range(3000)]
    lines.insert(1234, "spades.py --meta")
    assert any("spades.py --meta" in chunk for chunk in chunks("\n".join(lines), 100))


def test_a_script_too_long_to_read_is_sampled_from_end_to_end():
    words = ["".join(letters) for letters in product(ascii_lowercase, repeat=3)]
    pieces = chunks(" ".join(words), 100)
    assert len({piece[0] for piece in pieces}) == MAX_CHUNKS
    assert pieces[0].startswith("aaa")
    assert pieces[-1].endswith("zzz")


@given(st.text(st.characters() | st.sampled_from(" \n#\\\udcff")), st.integers(2, 40))
def test_any_text_gives_a_few_short_valid_chunks(script, max_chars):
    pieces = chunks(script, max_chars)
    assert 1 <= len(pieces) <= MAX_CHUNKS
    assert all(piece.encode() and len(piece) <= max_chars for piece in pieces)
