"""dondo demo"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from dondo.cli.scores import print_result
from dondo.cli.train import print_stages

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "sample"


def command(
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Recipe overrides, such as output=PATH.")
    ] = None,
) -> None:
    """Fine-tune the first layers of w2v-BERT on a built-in synthetic corpus, evaluate, and transcribe a clip."""
    from dondo.data.readers import read_corpus
    from dondo.evaluation.offline import transcribe_and_score
    from dondo.evaluation.report import Report
    from dondo.evaluation.result import EvaluationResult
    from dondo.inference.recognizer import Recognizer
    from dondo.training.api import run_recipe
    from dondo.training.recipe.schema import load_recipe

    recipe = load_recipe(SAMPLE_DIRECTORY / "recipe.yaml", [f"data.train={SAMPLE_DIRECTORY}", *(overrides or ())])
    print("The sample is synthetic Swahili and Setswana (espeak-ng). Its scores say nothing about real speech.\n")
    print_stages(run_recipe(recipe))

    recognizer = Recognizer.from_pretrained(Path(recipe.output))
    rows = [row for row in read_corpus([SAMPLE_DIRECTORY / "test.jsonl"]) if row.language in recognizer.languages]
    print("\nHeld-out sentences, in the training voices:")
    print_result(
        EvaluationResult(Report.from_rows(transcribe_and_score(recognizer, rows), recognizer.info.rules.policy))
    )

    clip = rows[0]
    hypothesis = recognizer.transcribe(clip.decode().samples, clip.language)
    print(f"\nReference:  {clip.text}\nHypothesis: {hypothesis}")
    print(f"\nThe run is in {recipe.output}. For your own recordings: dondo train data.train=PATH")
