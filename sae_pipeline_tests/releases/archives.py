"""Frozen projects, each in one archive beside this file."""

import tarfile
from pathlib import Path

import yaml


def pack(root, archive):
    def keep(info):
        unneeded = {".locks", ".cache"} & set(Path(info.name).parts)
        return None if unneeded else info.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "x:xz") as tar:
        tar.add(root, ".", filter=keep)


def thawed(name, bench):
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as tar:
        tar.extractall(bench.root, filter="data")
    bench.settings = yaml.safe_load(bench.file.read_text())
    return bench
