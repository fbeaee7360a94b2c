import pytest

from sae_pipeline import build, open_features
from sae_pipeline_tests.reports.contents import assert_shows_its_sae


@pytest.mark.parametrize(("kind", "suffix"), [("text_bench", ".txt"), ("image_bench", ".png")])
def test_a_folder_becomes_a_report_of_features_with_examples_from_it(request, kind, suffix):
    bench = request.getfixturevalue(kind)
    bench.write()
    assert (build(bench.file)["reports/s"] / "index.html").exists()
    assert_shows_its_sae(bench, "s")
    commonest = max(open_features(bench.store / "features/s"), key=lambda feature: feature.density)
    assert commonest.label
    assert commonest.examples[0].path.endswith(suffix)
