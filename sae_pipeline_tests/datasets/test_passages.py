import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sae_pipeline.datasets.text.passages import cut_passages
from sae_pipeline.pretrained import Template
from sae_pipeline_tests import tiny

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
stretches = st.tuples(st.text("ab é日😀\n\t", max_size=30), st.integers(1, 40))


@seeded
@given(st.lists(stretches, max_size=12), st.integers(1, 700))
def test_passages_are_the_text_however_it_is_read(parts, block):
    text = "".join(part * times for part, times in parts)
    passages = list(cut_passages([text], 64))
    assert "".join(passage.decode() for passage in passages) == text
    assert all(0 < len(passage) < 9 * 64 for passage in passages)
    assert list(cut_passages((text[at : at + block] for at in range(0, len(text), block)), 64)) == passages


def test_sizes():
    assert len(list(cut_passages([tiny.prose(0, 20_000)[:8191]], 8192))) == 1
    sizes = [len(passage) for passage in cut_passages([tiny.prose(0, 100_000)], 512)]
    assert np.mean(sizes) == pytest.approx(1024, rel=0.15)


@pytest.mark.parametrize("line_end", ["\n", " "])
def test_an_edit_changes_few_passages(line_end):
    text = tiny.prose(1, 200_000).replace("\n", line_end)
    before = set(cut_passages([text], 512))
    places = np.random.default_rng(0).integers(0, len(text), 8)
    changed = [len(set(cut_passages([f"{text[:at]}A new line.{line_end}{text[at:]}"], 512)) - before) for at in places]
    assert len(before) > 50
    assert max(changed) <= 4


@seeded
@given(st.integers(0, 200), st.integers(3, 40), st.sampled_from([[], [-2]]))
def test_every_token_is_in_exactly_one_window(length, context, suffix):
    windows = [window.tolist() for window in Template([-1], suffix, [], 0).windows(range(length), context)]
    assert [token for window in windows for token in window if token >= 0] == list(range(length))
    assert all(window[0] == -1 and window[len(window) - len(suffix) :] == suffix for window in windows)
    assert all(len(window) == context for window in windows[:-1])
