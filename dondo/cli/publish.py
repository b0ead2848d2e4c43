"""dondo publish"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dondo.cli import options
from dondo.cli.printing import print_json, print_table
from dondo.errors import DondoError


def command(
    source: Annotated[
        Path, Argument(metavar="SOURCE", help="A finished run, a checkpoint directory, or a prepared corpus.")
    ],
    repo: Annotated[str, Argument(metavar="REPO", help="OWNER/NAME on the Hub.")],
    public: Annotated[bool, Option("--public", help="Make the repository public. By default it is private.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Stage the files without uploading them.")] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Keep the staged files here. A dry run defaults to NAME.")
    ] = None,
    licence: Annotated[str | None, Option("--license", help="A Hub licence id, such as apache-2.0.")] = None,
    credit: Annotated[list[str] | None, Option(help="A source of local data, with its licence; repeatable.")] = None,
    domain: Annotated[str | None, Option(help="The data's domain, such as 'read news'.")] = None,
    dondo_url: Annotated[
        str | None, Option(metavar="URL", help="The Git repository of dondo, for the card's install line.")
    ] = None,
    lm: Annotated[
        bool, Option("--lm", help="Include the stored language models, whose n-grams reveal their training text.")
    ] = False,
    export: Annotated[Path | None, Option(help="Include this ONNX export of the model.")] = None,
    include_column: Annotated[
        list[str] | None, Option(metavar="NAME", help="Include this metadata column of the corpus; repeatable.")
    ] = None,
    workers: options.Workers = None,
    as_json: options.Json = False,
) -> None:
    """Publish a model, or a prepared corpus as a data set, to the Hub with a generated card."""
    from dondo.artifacts.prepared_corpus import is_prepared_corpus
    from dondo.publishing.api import Destination, publish_dataset, publish_model
    from dondo.publishing.card_rendering import PublisherInfo

    source, destination = source.expanduser(), Destination(repo, public, dry_run, output)
    publisher_info = PublisherInfo.from_options(licence, credit or (), domain, dondo_url)
    if is_prepared_corpus(source):
        if lm or export:
            raise DondoError(f"--lm and --export apply to a model, but {source} is a corpus. Remove them.")
        result = publish_dataset(source, destination, publisher_info, include_column or (), workers)
    elif include_column:
        raise DondoError(f"--include-column applies to a prepared corpus, and {source} is not one. Remove it.")
    else:
        result = publish_model(source, destination, publisher_info, export, include_lm=lm)
    directory, sizes = result.output_directory, result.file_sizes
    if as_json:
        print_json({"repo": repo, "url": result.url, "folder": directory and str(directory), "files": sizes})
        return
    print_table(("file", "bytes"), ((name, f"{size:,}") for name, size in sizes.items()))
    print(
        f"Published at {result.url}." if result.url else f"Nothing was uploaded. The staged files are in {directory}."
    )
