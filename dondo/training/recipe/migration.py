"""The recipe defaults of stored runs, so that a run resumes as it began."""

from operator import attrgetter

from dondo.training.recipe.schema import Recipe

# By `RunRecord.defaults_version`: keys that its runs lack, with the values that describe those runs.
_IMPLIED_VALUES: dict[int, dict[str, object]] = {
    1: {"augment.tempo": (1, 1), "augment.synthetic_noise_share": 0, "augment.copies": 0, "streaming.joined_share": 0},
}


def restore_defaults(recipe: Recipe, defaults_version: int) -> Recipe:
    """Return `recipe` with the defaults of `defaults_version`. Keys that differ from today's are kept."""
    defaults = Recipe.model_construct()
    overrides = {
        key: value
        for key, value in _IMPLIED_VALUES.get(defaults_version, {}).items()
        if attrgetter(key)(recipe) == attrgetter(key)(defaults)
    }
    if recipe.model.adapter and has_default_adapter(defaults_version):  # Built-in recipes now state that default.
        overrides["model.adapter"] = None
    return recipe.with_overrides(overrides) if overrides else recipe


def has_default_adapter(defaults_version: int) -> bool:
    """Whether a new CTC head gets the adapter if `model.adapter` is not set."""
    return defaults_version == 1
