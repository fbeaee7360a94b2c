import pytest


@pytest.fixture(scope="session")
def tokenizer(gpt2):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(gpt2)


@pytest.fixture(params=["text", "images"])
def either(request):
    """A workbench of each kind, and the name of its dataset and folder."""
    return request.getfixturevalue("text_bench" if request.param == "text" else "image_bench"), request.param
