import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_plugins.slurm.queue import count_tasks
from slurm_plugins.slurm.token import Per, State, Token

sizes = st.integers(1, 10**9)
tokens = st.builds(
    Token, st.from_regex(r"[0-9a-f]{17}", fullmatch=True), asked_mb=sizes, given_mb=sizes,
    state=st.sampled_from(State), per=st.sampled_from(Per), restarts=st.integers(0, 9),
    held=st.booleans(), late=st.booleans(),
)  # fmt: skip


@given(tokens, tokens, st.text(), st.text())
@pytest.mark.slow
def test_a_token_is_found_and_replaced_among_other_text(old, new, before, after):
    comment = f"{before} {old} {after}"
    assert Token.find(comment) == old
    assert new.written_over(comment) == f"{before} {new} {after}"


def test_format_1_stays_readable_with_keys_from_later_releases():
    text = "sfit1:id=ab,state=oom,held=1,per=cpu,asked=4000,given=300,gpu=a100"
    assert Token.find(text) == Token("ab", State.OOM, Per.CPU, 4000, 300, held=True)


@pytest.mark.parametrize("text", ["", "JS1:abc", "sfit1:id=1", "sfit1:id=1,state=cut,asked=x"])
def test_anything_else_is_no_token(text):
    assert Token.find(text) is None


@pytest.mark.parametrize(
    ("ranges", "count"), [("", 1), ("7", 1), ("0-99%5", 100), ("[1,4-10:2]", 5), ("x", 1)]
)
def test_array_sizes(ranges, count):
    assert count_tasks(ranges) == count
