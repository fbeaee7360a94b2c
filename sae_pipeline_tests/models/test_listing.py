import pytest
from typer.testing import CliRunner

from sae_pipeline.cli import app
from sae_pipeline_tests.models import zoo


def widths(*arguments):
    result = CliRunner().invoke(app, ["sites", *map(str, arguments)], catch_exceptions=False)
    return {name: int(width) for name, width, *_ in map(str.split, result.stdout.splitlines()[1:])}


def test_a_language_model_lists_what_its_pass_calls(gpt2):
    folded, found = widths(gpt2), widths(gpt2, "--all")
    assert {name.replace("*", "1") for name in folded} == {
        name for name in found if name.count(".0") + name.count(".2") == 0
    }
    assert (found["transformer.h.2"], found["transformer.h.0.mlp.c_fc"]) == (32, 128)
    assert "transformer.h" not in found


@pytest.mark.parametrize(
    ("save", "wanted"),
    [
        (zoo.save_clip, {"text_model.encoder.layers.*": 32, "visual_projection": 16}),
        (zoo.save_resnet, {"encoder.stages.0": 8, "encoder.stages.1": 16}),
        (zoo.save_text_to_image, {"unet.mid_block.attentions.0": 16}),
    ],
)
def test_other_kinds_list_their_widths(tmp_path, save, wanted):
    save(tmp_path)
    assert wanted.items() <= widths(tmp_path).items()


def test_own_models_and_pixels(tmp_path, monkeypatch):
    zoo.write_own_models(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert widths("own_models:convnet", "--resolution", 32) == {"0": 8, "1": 8, "2": 4}
    assert widths("own_models:Tagger")["layer"] == 16
    assert widths("pixels") == {"patches": 192}
