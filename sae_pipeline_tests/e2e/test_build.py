import pytest
from PIL import Image

from sae_pipeline import build, open_features
from sae_pipeline_tests.reports.contents import assert_shows_its_sae

DRAWS_PLOTS = True


@pytest.mark.parametrize(("kind", "suffix"), [("text_bench", ".txt"), ("image_bench", ".png")])
def test_a_folder_becomes_a_report_of_features_with_examples_from_it(request, kind, suffix):
    bench = request.getfixturevalue(kind)
    bench.write()
    assert (build(bench.file)["reports/s"] / "index.html").exists()
    assert_shows_its_sae(bench, "s")
    for plot in ("saes/s/curves.png", "reports/s/preview.png"):
        assert len(Image.open(bench.store / plot).getcolors(1 << 24)) > 10
    commonest = max(open_features(bench.store / "features/s"), key=lambda feature: feature.density)
    assert commonest.label
    assert commonest.examples[0].path.endswith(suffix)
