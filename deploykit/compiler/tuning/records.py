"""Tuning records on disk: what was tried at each site, and what `build` is to use there."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import pydantic

from deploykit.compiler.tuning.choices import VALUES
from deploykit.errors import InputError
from deploykit.profile.schema import Profile
from deploykit.support.files import check_readable, replacing
from deploykit.support.formats import check_version

FORMAT_VERSION = 1
MAX_BYTES = 64 * 2**20
Metric = Literal["seconds", "cycles", "instructions"]


def _known(choices: dict[str, int]) -> dict[str, int]:
    for name, value in choices.items():
        if value not in VALUES.get(name, ()):
            raise ValueError(f"no schedule has {name}={value}")
    return choices


Chosen = Annotated[dict[str, int], pydantic.AfterValidator(_known)]


class Trial(pydantic.BaseModel):
    choices: Chosen
    ratio: Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)] | None = None
    """Its cost over the default's."""
    error: str | None = None
    measurements: int = 1


class SiteRecord(pydantic.BaseModel):
    choices: Chosen = {}
    """Empty until a candidate has won within a whole model."""
    trials: list[Trial] = []


class Records(pydantic.BaseModel):
    format_version: Literal[1] = 1
    profile: Profile
    versions: dict[str, str]
    threads: int
    metric: Metric
    unfinished: bool = False
    """The last run stopped before it could choose among its trials."""
    sites: dict[str, SiteRecord] = {}

    @property
    def chosen(self) -> dict[str, dict[str, int]]:
        return {key: site.choices for key, site in self.sites.items() if site.choices}


def current_versions() -> dict[str, str]:
    return {package: version(package) for package in ("deploykit", "apache-tvm")}


def new_records(profile: Profile, threads: int, metric: Metric) -> Records:
    return Records(profile=profile, versions=current_versions(), threads=threads, metric=metric)


def write_records(path: Path, records: Records) -> None:
    with replacing(path) as draft:
        draft.write_text(records.model_dump_json(exclude_none=True) + "\n", encoding="utf-8")


def read_records(path: Path, profile: Profile) -> Records:
    check_readable(path, "file of tuning records", MAX_BYTES)
    hint = "Give a file that 'deploykit tune' wrote. Logs of AutoTVM and Ansor do not apply."
    try:
        fields = json.loads(path.read_bytes())
        check_version(path, fields["format_version"], FORMAT_VERSION)
        records = Records.model_validate(fields)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}", hint
        ) from error
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: not a file of tuning records", hint) from error
    if not records.profile.has_same_code_as(profile):
        raise InputError(
            f"{path}: the records are for {records.profile.describe_target()}, not "
            f"{profile.describe_target()}",
            "Tune again for this profile, into another file.",
        )
    return records
