"""Look up named systems, and read users' own from YAML."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ipujax.hardware.spec import COUNTS, RATES, System
from ipujax.reading import read_yaml

SystemLike = System | str | os.PathLike[str]
FORMAT_VERSION = 1
_RETIRED = ("update_byte_seconds",)  # fields of stored systems whose cost the model now derives from others
_IPUS_PER_HOST = 16  # a POD64 has up to four host servers (POD64 datasheet)


def _load_presets() -> tuple[dict[str, System], dict[str, float]]:
    folder = Path(__file__).parent
    written = read_yaml(folder / "fitted.yaml")
    fitted: dict[str, Any] = {name: float(value) for name, value in written.items() if name in RATES}
    presets: dict[str, System] = {}
    for name, fields in read_yaml(folder / "presets.yaml").items():
        base = fields.pop("base", None)
        presets[name] = (
            presets[base].replace(name=name, **fields) if base else System(name, **fields, **fitted)
        )
    for prefix, chip in (("pod", "gc200"), ("bow-pod", "bow")):
        for ipus in (4, 8, 16, 32, 64, 128, 256):
            name, hosts = f"{prefix}{ipus}", max(1, ipus // _IPUS_PER_HOST)
            presets[name] = presets[chip].replace(name=name, ipus=ipus, hosts=hosts)
    return presets, fitted


PRESETS, FITTED = _load_presets()


def system(name_or_path: SystemLike = "bow", **fields: Any) -> System:
    """Return a preset by name, or the system of a YAML file, with any fields changed.

    >>> system("bow", tiles=64)
    System('bow', ipus=1, tiles=64, tile_bytes=638976)

    `ipus=n` links any number of single chips, and takes a partition of a machine or Pod.
    """
    if isinstance(name_or_path, System):
        base = name_or_path
    elif not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(f"system must be a System, a name or a YAML file's path, not {name_or_path!r}")
    elif str(name_or_path).lower() in PRESETS:
        base = PRESETS[str(name_or_path).lower()]
    elif (path := Path(os.path.expanduser(name_or_path))).is_file():
        base = _read(path)
    else:
        raise ValueError(f"system {str(name_or_path)!r} is neither a file nor one of {', '.join(PRESETS)}")
    changed = base.replace(**_parsed(fields)) if fields else base
    if 1 < base.ipus < changed.ipus:
        raise ValueError(f"ipus={changed.ipus} is more than the {base.ipus} IPUs of {base.name}")
    return changed


def _read(path: Path) -> System:
    fields = {"name": path.stem} | _parsed(read_yaml(path))
    try:
        if str(version := fields.pop("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
            raise ValueError(f"it has format version {version}, and this release reads {FORMAT_VERSION}")
        if (base := str(fields.pop("base", "bow")).lower()) not in PRESETS:
            raise ValueError(f"base {base!r} is not one of {', '.join(PRESETS)}")
        return PRESETS[base].replace(**fields)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _parsed(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a file's fields, in which a number may be in quotes and a count may be `1e6`."""
    return {
        key: str(value) if key == "name" else _number(key, value)
        for key, value in fields.items()
        if key not in _RETIRED
    }


def _number(key: str, value: Any) -> Any:
    if key not in (*RATES, *COUNTS, "watts_per_ipu") or not isinstance(value, str | float):
        return value
    try:
        number = float(value)
    except ValueError:
        return value
    return int(number) if key in COUNTS and number.is_integer() else number


def with_more_ipus(given: System, ipus: int) -> System:
    """Return the next Pod of the same chips, or else just so many of them."""
    pod = max(4, 1 << (ipus - 1).bit_length())
    chip = given.replace(name="chip", ipus=1, hosts=1)
    for preset in (PRESETS.get(f"{prefix}pod{pod}") for prefix in ("", "bow-")):
        if preset and preset.replace(name="chip", ipus=1, hosts=1) == chip:
            return preset
    return given.replace(ipus=min(ipus, given.most_ipus))
