from sae_pipeline import build


def test_text_goes_from_a_folder_to_a_report(text_bench):
    text_bench.write()
    assert (build(text_bench.file)["reports/s"] / "index.html").exists()


def test_images_go_from_a_folder_to_a_report(image_bench):
    image_bench.write()
    assert (build(image_bench.file)["reports/s"] / "index.html").exists()
