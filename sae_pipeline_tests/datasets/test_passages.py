import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sae_pipeline.datasets.text.passages import cut_passages
from sae_pipeline.engine.hub.pretrained import Template
from testbed import tiny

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
    sizes = [len(b"".join(passage.split())) for passage in cut_passages([tiny.prose(0, 100_000)], 512)]
    assert np.mean(sizes) == pytest.approx(1024, rel=0.15)


@pytest.mark.parametrize("line_end", ["\n", " ", "。", ""])
def test_an_edit_changes_few_passages(line_end):
    text = tiny.prose(1, 200_000).replace("\n", line_end)
    if not line_end.isspace():
        text = text.translate({code: 0x4E00 + code for code in range(128)})
    before = set(cut_passages([text], 512))
    places = np.random.default_rng(0).integers(0, len(text), 8)
    changed = [len(set(cut_passages([f"{text[:at]}新的一行{line_end}{text[at:]}"], 512)) - before) for at in places]
    assert len(before) > 50
    assert max(changed) <= 4


@seeded
@given(st.integers(0, 200), st.integers(3, 40), st.sampled_from([[], [-2]]))
def test_every_token_is_in_exactly_one_window(length, context, suffix):
    template = Template([-1], suffix, [], 0)
    windows = [window.tolist() for window in template.windows(np.arange(length), context - template.size)]
    assert [token for window in windows for token in window if token >= 0] == list(range(length))
    assert all(window[0] == -1 and window[len(window) - len(suffix) :] == suffix for window in windows)
    assert all(len(window) == context for window in windows[:-1])


def test_trailing_whitespace_moves_no_cut():
    text = tiny.prose(2, 100_000)
    plain, padded = (list(cut_passages([each], 512)) for each in (text, text.replace("\n", " \t \n") + "\n\n"))
    assert [passage.split() for passage in plain] == [passage.split() for passage in padded]
