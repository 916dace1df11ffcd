"""Finds the kernels and presets, which a wheel holds inside the package and a checkout beside it."""

from functools import cache
from pathlib import Path


def folder(name: str) -> Path:
    package = Path(__file__).resolve().parent
    beside = package.parent / name
    inside = package / "_data" / name
    return inside if inside.is_dir() else beside


@cache
def kernel_source(name: str) -> str:
    return (folder("kernels") / f"{name}.cl").read_text(encoding="utf-8")


def preset_names() -> list[str]:
    return sorted(path.stem for path in folder("pipelines").glob("*.json") if "." not in path.stem)
