"""dondo recipes"""

from typing import Annotated

from typer import Argument, Option

from dondo.cli.printing import print_table
from dondo.errors import DondoError, format_suggestion


def command(
    name: Annotated[str | None, Argument(help="Print only the path of the file with this name.")] = None,
    keys: Annotated[bool, Option("--keys", help="Print the reference of all recipe keys.")] = False,
) -> None:
    """List the built-in recipes, studies and cluster configuration files."""
    from dondo.training.recipe.builtin import list_builtin_files, read_description

    files = list_builtin_files()
    if keys:
        from dondo.training.recipe.reference import render_key_reference

        print(render_key_reference())
    elif name is None:
        rows = ((file_name, read_description(path)) for file_name, path in files.items())
        print_table(("name", "description"), rows, text_columns=2)
    elif name in files:
        print(files[name])
    else:
        raise DondoError(f"No recipe is named '{name}'.{format_suggestion(name, files)} `dondo recipes` lists them.")
