"""The hardware and the versions that a measurement belongs to."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

PACKAGES = ("canter", "llvmlite", "numpy", "jax", "optax", "torch", "scikit-learn", "onnxruntime")


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def processor() -> str:
    try:
        text = Path("/proc/cpuinfo").read_text()
    except OSError:
        text = ""
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", text, re.MULTILINE))
    name = facts.get("model name") or platform.processor() or platform.machine()
    # Virtual machines often hide the model's name, but not its number.
    details = [f"{key} {facts[key]}" for key in ("cpu family", "model") if key in facts]
    details += [flag for flag in ("avx2", "avx512f", "avx512_bf16") if flag in text]
    return f"{name} ({', '.join(details)})" if details else name


def describe() -> dict[str, str]:
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    hardware = f"{cores()} cores of {processor()}, {platform.system()}"
    return {"hardware": hardware, "versions": ", ".join(versions)}
