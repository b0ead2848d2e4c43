"""The built-in recipes, studies and cluster configuration files."""

from pathlib import Path

from dondo.errors import DondoError, format_suggestion
from dondo.files import read_text

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
# A wheel has the files inside the package; a source checkout has them beside it.
_IS_WHEEL = (_PACKAGE_DIRECTORY / "configs").is_dir()
CONFIG_DIRECTORY = (_PACKAGE_DIRECTORY if _IS_WHEEL else _PACKAGE_DIRECTORY.parent) / "configs"


def list_builtin_files() -> dict[str, Path]:
    """Return the path of each built-in file by its name, such as `family/hau`."""
    paths = sorted(path for path in CONFIG_DIRECTORY.rglob("*") if path.suffix in (".yaml", ".slurm"))
    return {path.relative_to(CONFIG_DIRECTORY).with_suffix("").as_posix(): path for path in paths}


def read_description(path: Path) -> str:
    """Return the first comment line of a built-in file."""
    return next(line[2:] for line in read_text(path).splitlines() if line.startswith("# "))


def find_recipe(name: Path, base_directory: Path = Path()) -> Path:
    """Resolve `name` as a file relative to `base_directory`, or else as a built-in recipe.

    Both `t4` and `configs/t4.yaml` name the same built-in recipe.

    Raises:
        DondoError: `name` is neither a file nor a built-in recipe.
    """
    if (path := base_directory / name).exists() and not path.is_dir():
        return path
    files, key = list_builtin_files(), name.as_posix().removeprefix("configs/").removesuffix(".yaml")
    if key not in files:
        hint = format_suggestion(key, files) or " `dondo recipes` lists them."
        raise DondoError(f"Cannot read {path}: it is neither a file nor a built-in recipe.{hint}")
    return files[key]
