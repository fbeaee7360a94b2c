import random

from sae_pipeline.config.globs import glob_enters, glob_matches

NAMES = ["a", "ab", "b.c", "b+"]
STEPS = ["a", "*", "**", "a*", "?b", "[ab]*", "b.c", "b+"]


def test_globs_match_what_pathlib_finds_and_no_needed_folder_is_skipped(tmp_path):
    files = [f"{first}/{second}/{third}" for first in NAMES for second in NAMES for third in NAMES]
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    draw = random.Random(0)
    for _ in range(150):
        pattern = "/".join([*draw.choices(STEPS, k=draw.randint(0, 2)), draw.choice(STEPS[:2] + STEPS[3:])])
        found = [path.relative_to(tmp_path).as_posix() for path in tmp_path.glob(pattern)]
        expected = [file for file in files if any(f"{file}/".startswith(f"{each}/") for each in found)]
        assert [file for file in files if glob_matches(pattern, file)] == expected, pattern
        for file in expected:
            assert glob_enters(pattern, file.split("/")[0]), pattern
            assert glob_enters(pattern, file.rpartition("/")[0]), pattern
