"""The files that describe a published data set, and are no part of it."""

import re
from collections.abc import Collection

_LICENCES = r"(mit|apache|bsd|l?gpl|cc[-\w]*|odc[-\w]*|data|code)[-_v.\d]*"
_PROSE = re.compile(
    rf"(readme([-_.][a-z]{{2}}([-_][a-z]{{2}})?)?|licen[cs]e([-_.]({_LICENCES}))?|copying|notice|citation|changelog"
    r"|data_?card|dataset_card|(sha\d*|md5|check)sums?)\.(md|markdown|txt)",
    re.IGNORECASE,
)
_METADATA = re.compile(
    r"(dataset_infos?|dataset_dict|dataset-metadata|state|croissant|config|_info|sizes|\d+_stats)\.json"
    r"|metadata\.(json|jsonl|csv|parquet)|cache-[0-9a-f]{16}.*\.arrow",
    re.IGNORECASE,
)
_MOST_STRAY_CARDS = 10
"""With more of them in folders that hold no records, they are what the corpus is made of."""


def has_name_of_card(name: str) -> bool:
    return bool(_PROSE.fullmatch(name) or _METADATA.fullmatch(name))


def real_cards(named: Collection[str], published_folders: Collection[str]) -> frozenset[str]:
    """Of the paths with a card's name, those that are cards beside other data.

    `published_folders` hold records or compressed files, and end in a slash. Among plain texts a README is one more.
    """
    prose = {path for path in named if _PROSE.fullmatch(path.rpartition("/")[2])}
    above_records = {
        path for path in prose if any(folder.startswith(path[: path.rfind("/") + 1]) for folder in published_folders)
    }
    stray = prose - above_records
    are_strays_cards = bool(published_folders) and len(stray) <= _MOST_STRAY_CARDS
    return frozenset(named) - (set() if are_strays_cards else stray)
