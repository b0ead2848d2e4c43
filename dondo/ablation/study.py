"""Loading a study file: a base recipe, and a `study` section with the overrides of each arm."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field

from dondo.errors import DondoError, format_suggestion
from dondo.training.recipe.loading import apply_overrides, parse_overrides, validate_config
from dondo.training.recipe.schema import PositiveFloat, Recipe, Section, Seed, StringList, ensure_list, load_config

MAX_RUNS = 1000
SHARED_DIRECTORY_NAME = "shared"


class StudySection(BaseModel):
    model_config = Section.model_config

    arms: dict[str, dict[str, Any] | None] = {}
    """The recipe overrides of each arm, by arm name. Keys may be dotted."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Grid search: values by recipe key. Every combination is an arm, crossed with `arms` if both are given."""
    control: str | None = None
    """The baseline arm that the others are compared with. Default: the first."""
    seeds: Annotated[list[Seed], BeforeValidator(ensure_list), Field(min_length=1)] = [0, 1]
    """Every arm is trained once with each seed."""
    per_language: StringList = []
    """Arms that train one model for each of `data.languages`, whose scores are pooled."""
    step_scale: PositiveFloat = 1
    """Multiplies the `steps` and `epochs` of every stage."""


class _StudyFile(Section):
    """Gives validation errors the `study.` key prefix."""

    study: StudySection


class _ArmConfig(NamedTuple):
    overrides: dict[str, Any]
    is_per_language: bool


@dataclass(frozen=True)
class Study:
    """A validated study, expanded to the recipe of every run."""

    directory: Path
    control: str
    seeds: list[int]
    arms: dict[str, dict[int, list[Recipe]]]  # By arm and seed: one recipe, or one for each language.

    @property
    def shared_directory(self) -> Path:
        """The stage and activation cache. It is a sibling of `directory`, so studies with one `output` share it."""
        return self.directory.parent / SHARED_DIRECTORY_NAME


def load_study(path: Path, overrides: Sequence[str] = ()) -> Study:
    """Read a study file and validate the recipe of every run.

    Args:
        path: A YAML file, or the name of a built-in study.
        overrides: `key=value` arguments, which apply to every arm.

    Raises:
        DondoError: The `study` section, or the recipe of any arm, is invalid.
    """
    config = load_config(path, parse_overrides(overrides))
    if "study" not in config:
        raise DondoError(f"{path} has no `study` section. Add one with arms or a grid, as in docs/ablations.md.")
    section = validate_config(_StudyFile, {"study": config.pop("study")}).study
    if path.stem == SHARED_DIRECTORY_NAME:
        raise DondoError(f"A study's directory is named after its file, and '{path.stem}' is reserved. Rename {path}.")
    if max(1, len(section.arms)) * prod(map(len, section.grid.values())) * len(section.seeds) > MAX_RUNS:
        raise DondoError(f"The study has more than {MAX_RUNS} runs. Use a smaller study.grid or fewer study.seeds.")
    arm_configs = _expand_arms(section)
    if len(arm_configs) < 2:
        raise DondoError("A study needs two arms or more. Set study.arms or study.grid.")
    for name in filter(None, (section.control, *section.per_language)):
        if name not in arm_configs and (name == section.control or name not in section.arms):
            raise DondoError(
                f"The study has no arm '{name}'.{format_suggestion(name, arm_configs)} "
                f"It has: {'; '.join(arm_configs)}."
            )
    directory = Path(config.get("output") or "runs/studies").expanduser() / path.stem
    seeds = list(dict.fromkeys(section.seeds))
    arms = {}
    for name, arm in arm_configs.items():
        arm_directory = directory / _slugify(name)
        try:
            arms[name] = {seed: _build_recipes(config, arm, arm_directory, seed, section.step_scale) for seed in seeds}
        except DondoError as error:
            raise DondoError(f"In the arm '{name}': {error}") from None
    return Study(directory, section.control or next(iter(arms)), seeds, arms)


def _expand_arms(section: StudySection) -> dict[str, _ArmConfig]:
    """Cross `arms` with `grid`. An arm's full name includes its grid point."""
    arms = {}
    for base_name, overrides in (section.arms or {"": None}).items():
        for values in product(*section.grid.values()):
            point = dict(zip(section.grid, values, strict=True))
            name = ", ".join(filter(None, (base_name, *(f"{key}={value}" for key, value in point.items()))))
            arms[name] = _ArmConfig((overrides or {}) | point, base_name in section.per_language)
    return arms


def _slugify(name: str) -> str:
    """Return a directory name that is unique to `name` on case-insensitive file systems too."""
    slug = re.sub(r"[^a-z0-9_-]+", "-", name.lower()).strip("-")[:60]
    return slug if slug == name else f"{slug}-{zlib.crc32(name.encode()):08x}".lstrip("-")


def _build_recipes(
    base_config: dict[str, Any], arm: _ArmConfig, directory: Path, seed: int, step_scale: float
) -> list[Recipe]:
    def scale_steps(step_count: int) -> int:
        return max(1, round(step_count * step_scale))

    if reserved_keys := arm.overrides.keys() & {"seed", "output"}:
        raise DondoError(f"an arm cannot set {reserved_keys.pop()}. Use study.seeds, or the top-level output.")
    run_config = base_config | {"seed": seed, "output": directory / f"seed-{seed}"}
    recipe = validate_config(Recipe, apply_overrides(run_config, arm.overrides.items(), merge=True))
    for stage in recipe.stages:
        stage.epochs = stage.epochs and stage.epochs * step_scale
        stage.steps = stage.steps and scale_steps(stage.steps)
        if length := stage.auto_length:
            length.epochs *= step_scale
            length.min_steps, length.max_steps = scale_steps(length.min_steps), scale_steps(length.max_steps)
    if not arm.is_per_language:
        return [recipe]
    if not recipe.data.languages:
        raise DondoError("study.per_language needs the languages. List them in data.languages.")
    return [
        recipe.with_overrides({"data.languages": [code], "output": f"{recipe.output}-{_slugify(code)}"})
        for code in recipe.data.languages
    ]
