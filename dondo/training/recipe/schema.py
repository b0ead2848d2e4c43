"""The recipe schema. Field names are the recipe keys, and their docstrings are the reference in the docs."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from dondo.artifacts.checkpoint import MAX_PREFIX_FRAMES
from dondo.audio.chunking import MAX_CHUNK_MS, MIN_CHUNK_MS
from dondo.audio.decoding import MAX_CLIP_S
from dondo.data.noise import MAX_ABS_SNR_DB
from dondo.errors import DondoError
from dondo.text.languages import resolve_language_code
from dondo.training.recipe.loading import apply_overrides, parse_overrides, read_config, validate_config

SELF_TRAINING_ROUNDS = 2


def ensure_list(value: Any) -> Any:
    """Wrap a scalar, so that a list-valued key accepts a single value."""
    return [value] if isinstance(value, str | Path | int | float) else value


def _normalize_language_codes(names: list[str]) -> list[str]:
    try:
        return sorted({resolve_language_code(part) for name in names for part in name.split(",")})
    except DondoError as error:
        raise ValueError(str(error)) from None


def _sort_pair(pair: tuple[float, float]) -> tuple[float, float]:
    return min(pair), max(pair)


StringList = Annotated[list[str], BeforeValidator(ensure_list)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
PositiveFloat = Annotated[float, Field(gt=0)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Probability = Annotated[float, Field(ge=0, le=1)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Decibels = Annotated[float, Field(ge=-MAX_ABS_SNR_DB, le=MAX_ABS_SNR_DB)]
SpeedFactor = Annotated[float, Field(ge=0.5, le=2)]
PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
ChunkMs = Annotated[int, Field(ge=MIN_CHUNK_MS, le=MAX_CHUNK_MS, multiple_of=40)]


class Section(BaseModel):
    """The base of every recipe section. Unknown keys and non-finite numbers are errors."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )


class DataSection(Section):
    train: StringList = []
    """The training set: a manifest, a corpus directory or a Hub dataset id, or a list of them. Required."""
    dev: StringList = []
    """The validation set, for model selection. Default: the dev split beside `train`, else rows held out of it."""
    test: StringList = []
    """The test set. Training never evaluates on it, and only checks it for audio leakage into other splits."""
    columns: dict[str, str] = {}
    """Column names by role, such as `{text: sentence}`, where they cannot be inferred."""
    audio_root: str | None = None
    """The base directory of relative audio paths, where it cannot be inferred."""
    languages: Annotated[StringList, AfterValidator(_normalize_language_codes)] = []
    """Use only these languages. If there is just one, it also labels the rows that have no language."""
    dev_share: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The fraction of each language to hold out as a validation split when there is no dev data."""
    max_duration_s: Annotated[float, Field(gt=0, le=MAX_CLIP_S)] = 60
    """The maximum training clip duration. Longer rows are dropped and counted; dev rows have no limit."""
    keep: StringList = []
    """Kinds of audit finding whose rows are not filtered out, such as `digits`."""
    balance: Probability = 0.5
    """Language balancing (temperature sampling): 0 samples in proportion to hours, 1 samples uniformly."""
    max_hours: PositiveFloat | None = None
    """Train on a subset of this many hours for each language. Default: all of the data."""
    replay: StringList = []
    """Replay data in the base model's languages, against catastrophic forgetting. Its dev rows are scored too."""
    replay_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The fraction of each epoch's audio that is replay data."""
    unlabeled: StringList = []
    """Untranscribed audio: files, directories, manifests or Hub datasets. `model.teacher` labels it if that is set.
    Otherwise it is for self-training, and if no stage has `pseudo_label`, two such stages follow the main one."""
    unlabeled_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The fraction of the audio that is pseudo-labelled, once the labels exist."""


class ModelSection(Section):
    base: str = "facebook/w2v-bert-2.0"
    """The pretrained encoder or CTC model: a Hub id, a checkpoint directory or a run directory. A CTC model's tokenizer
    is extended with new characters; otherwise the vocabulary is built from the training transcripts."""
    layers: PositiveInt | None = None
    """Truncate the encoder to its first `layers` conformer layers. Default: all layers."""
    frozen_layers: NonNegativeInt = 0
    """Layer freezing: the number of lower conformer layers that are not trained."""
    adapter: bool | None = None
    """Add DONDO's convolutional adapter (`add_adapter`), which subsamples to 40 ms frames before the CTC head. Without
    it the frames are 20 ms, which fast speech needs. Default: false, or as in a CTC base model."""
    adapter_start: Literal["random", "mean"] = "random"
    """The initialization of a new adapter. `mean` averages each pair of frames, which suits a short first stage with a
    high learning rate."""
    prefix_frames: Annotated[int, Field(ge=0, le=MAX_PREFIX_FRAMES)] | None = None
    """The language prefix length in frames. Default: 1 if multilingual and 0 if not, or as in the base model."""
    unprefixed_share: Fraction = 0.1
    """Prefix dropout: the fraction of training rows without the prefix, so that the language can be omitted at
    inference."""
    text_policy: str | None = None
    """The text normalization policy for training and scoring: a name or a YAML file. Default: `standard`, or as in a
    base model that dondo trained."""
    dropout: Fraction | None = None
    """The dropout probability after the convolutions and before the CTC head. Default: the base model's."""
    layerdrop: Fraction = 0.0
    """LayerDrop: the probability of skipping each trainable conformer layer. It never applies to the adapter."""
    teacher: str | None = None
    """Knowledge distillation from this model: a run directory, a checkpoint, an export or a Hub id."""
    teacher_weight: NonNegativeFloat = 1.0
    """The weight of the KL divergence from the teacher's frame posteriors. 0 uses only its pseudo-labels."""


class BatchSection(Section):
    seconds: PositiveFloat = 120
    """The effective batch size in seconds of audio: one optimizer step, over all processes and gradient accumulation
    steps."""
    accumulation: PositiveInt = 1
    """Gradient accumulation steps: the minimum number of microbatches per process and optimizer step. On a GPU it is
    raised until a microbatch fits in memory."""
    workers: NonNegativeInt | None = None
    """DataLoader worker processes (`num_workers`), which decode audio. Default: up to 12 per GPU, 0 on a CPU."""


class SpecAugmentSection(Section):
    time_share: Fraction = 0.05
    """SpecAugment time masking: the fraction of each clip's frames to mask. 0 disables it."""
    time_ms: Annotated[int, Field(ge=20)] = 200
    """The length of one SpecAugment time mask."""
    frequency_bins: Annotated[int, Field(ge=0, le=40)] = 10
    """SpecAugment frequency masking: the maximum width of each of two masks over the 80 mel bins. Applies only when the
    run trains from the first layer."""


class AugmentSection(Section):
    noise: StringList = []
    """Background noise for data augmentation: audio files, directories of them or Hub datasets."""
    noise_share: Probability = 0.6
    """The probability of adding recorded noise to a row."""
    synthetic_noise_share: Probability = 0.3
    """The probability of adding synthetic coloured noise to a row that gets no recorded noise."""
    snr_db: Annotated[tuple[Decibels, Decibels], AfterValidator(_sort_pair)] = (0, 20)
    """The range from which each row's signal-to-noise ratio (SNR) is sampled uniformly."""
    speeds: Annotated[list[SpeedFactor], BeforeValidator(ensure_list), Field(min_length=1)] = [1.0]
    """Speed perturbation: the factors to sample from, such as `[0.9, 1, 1.1]`."""
    tempo: Annotated[tuple[SpeedFactor, SpeedFactor], AfterValidator(_sort_pair)] = (1, 1.9)
    """Tempo perturbation: the range of factors by which a row is sped up, with the same pitch, up to 20 characters a
    second. `[1, 1]` disables it."""
    telephone_share: Probability = 0.0
    """The probability of narrowband telephone simulation: a 300 to 3400 Hz band-pass filter and 8-bit μ-law."""
    copies: NonNegativeInt = 2
    """With frozen layers, the number of fixed augmented copies of each row, whose activations are cached. 0 augments a
    row anew at each use, as a run without frozen layers always does."""

    @property
    def is_enabled(self) -> bool:
        return bool(self.applies_to_dev or self.synthetic_noise_share or {*self.speeds, *self.tempo} != {1})

    @property
    def applies_to_dev(self) -> bool:
        """Whether to score augmented dev audio too, since clean audio does not measure robustness."""
        return bool(self.noise or self.telephone_share)


class SelfTrainingSection(Section):
    keep_share: Annotated[float, Field(gt=0, le=1)] = 0.75
    """The fraction of the pseudo-labelled segments to train on, the most confident first."""
    language_model: StringList = []
    """ARPA files to decode the pseudo-labels with. Default: those stored with `model.teacher` or `model.base`."""
    time_share: Fraction = 0.2
    """Strong augmentation: the minimum of `spec_augment.time_share` while the model trains on its own labels."""
    dev_tolerance: NonNegativeFloat = 0.1
    """The relative increase of the dev score that a `pseudo_label` stage may cause and still be kept, so that dev rows
    from the transcribed domain do not veto a gain in the other. An increase within two standard errors is tolerated
    too, unless this is 0. Use 0 if dev is like `data.unlabeled`."""


class LanguageIdSection(Section):
    weight: NonNegativeFloat = 0.2
    """The weight of the language identification (LID) loss in a multilingual model. 0 omits the LID head."""
    self_conditioning: bool | None = None
    """Condition every frame on the LID head's posterior. Default: false, or as in the base model."""


class SemanticSection(Section):
    weight: NonNegativeFloat = 0.0
    """The weight of LAU's auxiliary semantic loss. 0 disables it."""
    model: str = "sentence-transformers/LaBSE"
    """The frozen sentence embedding model: a Hub id or a directory."""
    column: str | None = None
    """The column to embed, such as a translation. Default: the transcript."""
    distance: Literal["cosine", "mse"] = "cosine"
    """The loss function between a predicted embedding and its target."""


class LoraSection(Section):
    rank: NonNegativeInt = 0
    """The LoRA rank (PEFT's `r`): train low-rank updates and freeze the encoder. 0 is full fine-tuning."""
    alpha: PositiveFloat | None = None
    """LoRA updates are scaled by `alpha / rank`. Default: twice the rank."""
    dropout: Fraction = 0.05
    """The dropout probability on the input of the LoRA layers."""
    targets: Annotated[
        list[Literal["attention", "feed_forward"]], BeforeValidator(ensure_list), Field(min_length=1)
    ] = ["attention"]
    """The target modules: the linear projections that get a LoRA update."""
    int8_base: bool = False
    """8-bit quantization (bitsandbytes) of the frozen projections during training. Requires `lora.rank`."""

    @model_validator(mode="after")
    def _require_rank(self) -> Self:
        if self.int8_base and not self.rank:
            raise ValueError("lora.int8_base=true freezes the quantized weights, so it needs LoRA. Set lora.rank too")
        return self


class StreamingSection(Section):
    chunk_ms: Annotated[list[ChunkMs], BeforeValidator(ensure_list)] = []
    """The chunk sizes of dynamic chunk training, for cache-aware streaming. Default: 80, 160, 320, 560 and 1120, or as
    in a chunk-trained base model."""
    left_context_ms: PositiveInt | None = None
    """The left context that a chunk attends to, at least 1280. Default: 4480, or as in a chunk-trained base model."""
    chunked_share: Annotated[float, Field(gt=0, le=1)] = 0.6
    """The fraction of steps with chunked attention. The others have full context."""
    distillation: NonNegativeFloat = 1.0
    """The weight of the self-distillation loss from the full-context output to the chunked output. 0 skips the extra
    forward pass."""
    joined_share: Probability = 0.3
    """The fraction of rows that a streaming stage concatenates into clips of up to 30 s, like a continuous stream."""
    select_on: Annotated[list[Literal["offline"] | ChunkMs], BeforeValidator(ensure_list)] = []
    """The dev conditions whose mean score selects the best checkpoint. Default: `offline` and the median chunk size."""


class AutoLength(Section):
    epochs: PositiveFloat
    """The number of epochs, before the bounds apply."""
    min_steps: PositiveInt
    """The minimum number of optimizer steps, for a small corpus."""
    max_steps: PositiveInt
    """The maximum number of optimizer steps, for a large corpus."""

    @model_validator(mode="after")
    def _require_ordered_bounds(self) -> Self:
        if self.min_steps > self.max_steps:
            raise ValueError(f"min_steps ({self.min_steps}) exceeds max_steps ({self.max_steps}). Lower it")
        return self


class Stage(Section):
    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,39}$")]
    """The stage's name in logs, and in overrides such as `stages.main.epochs=3`."""
    learning_rate: PositiveFloat
    """The peak learning rate."""
    head_learning_rate: PositiveFloat | None = None
    """The peak learning rate of the adapter and the heads. Default: `learning_rate`."""
    output_learning_rate: PositiveFloat | None = None
    """The peak learning rate of the CTC output layer, `lm_head`. Default: `head_learning_rate`."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """The AdamW optimizer's beta1 and beta2. Lower values suit a stage with few steps."""
    auto_length: AutoLength | None = None
    """A length in epochs that is clamped to a range of steps, so that it suits any corpus size."""
    epochs: PositiveFloat | None = None
    """The number of training epochs, which may be fractional. It takes precedence over `auto_length`. Default: 1."""
    steps: PositiveInt | None = None
    """The number of optimizer steps (`max_steps`). It takes precedence over `epochs`."""
    warmup_share: Fraction = 0.1
    """The warmup ratio: the fraction of the stage's steps over which the learning rate rises from zero."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate scheduler after the warmup: constant, or linear or cosine decay."""
    evaluations: PositiveInt = 4
    """The number of evenly spaced evaluations on the dev set, the last at the end of the stage."""
    patience: PositiveInt | None = None
    """Early stopping: end the stage after this many consecutive evaluations without improvement."""
    head_only: bool = False
    """Freeze the encoder, and train only the adapter and the heads."""
    frozen_layers: NonNegativeInt | None = None
    """Overrides `model.frozen_layers` in this stage."""
    streaming: bool | None = None
    """Enable dynamic chunk training, for cache-aware streaming. Default: as in the previous stage, or for the first
    stage as in the base model."""
    pseudo_label: bool = False
    """A round of self-training: the best model so far labels `data.unlabeled`, for this stage and the later ones."""
    data: DataSection | None = None
    """Keys that override those of `data` in this stage."""

    @model_validator(mode="after")
    def _default_to_one_epoch(self) -> Self:
        if not (self.epochs or self.auto_length):
            self.epochs = 1.0
        return self

    def get_step_count(self, steps_per_epoch: float) -> int:
        """Return the planned number of optimizer steps."""
        if self.steps:
            return self.steps
        if self.epochs:
            return max(1, round(self.epochs * steps_per_epoch))
        length = self.auto_length
        assert length
        return min(max(round(length.epochs * steps_per_epoch), length.min_steps), length.max_steps)


def _create_default_stages() -> list[Stage]:
    def build_stage(name: str, epochs: float, min_steps: int, max_steps: int, **settings: Any) -> Stage:
        length = AutoLength(epochs=epochs, min_steps=min_steps, max_steps=max_steps)
        return Stage(name=name, auto_length=length, **settings)

    return [
        build_stage("head", 0.5, 100, 1000, learning_rate=5e-4, evaluations=1, head_only=True),
        build_stage("main", 10, 400, 150_000, learning_rate=5e-5, evaluations=10, patience=3),
        build_stage("anneal", 4, 160, 30_000, learning_rate=5e-6, evaluations=8, patience=3),
        build_stage("polish", 1, 40, 7500, learning_rate=5e-7, evaluations=2),
    ]


class Recipe(Section):
    """The configuration of a training run. `dondo recipes --keys` describes every key."""

    output: str = "runs/dondo"
    """The output directory of the run (`output_dir`). Training resumes from a checkpoint that it finds there."""
    data: DataSection = DataSection()
    model: ModelSection = ModelSection()
    stages: Annotated[list[Stage], Field(min_length=1, default_factory=_create_default_stages)]
    batch: BatchSection = BatchSection()
    spec_augment: SpecAugmentSection = SpecAugmentSection()
    augment: AugmentSection = AugmentSection()
    language_id: LanguageIdSection = LanguageIdSection()
    semantic: SemanticSection = SemanticSection()
    lora: LoraSection = LoraSection()
    streaming: StreamingSection = StreamingSection()
    self_training: SelfTrainingSection = SelfTrainingSection()
    select_by: Literal["cer", "wer"] = "cer"
    """The model selection metric: the dev error rate, macro-averaged over languages, that picks the best checkpoint."""
    seed: Seed = 0
    """The random seed of weight initialization, batch sampling, masking and dropout."""
    weight_decay: NonNegativeFloat = 0.01
    """The AdamW optimizer's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradient clipping: the maximum gradient norm."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Mixed precision training. `auto` is bf16 if the hardware supports it, else fp16 on a GPU and fp32 on a CPU."""
    gradient_checkpointing: bool | None = None
    """Gradient checkpointing (activation checkpointing): recompute each layer in the backward pass, which saves memory
    for a third more computation. Default: only if a step would run out of memory."""
    kernels: Literal["auto", "reference", "triton"] = "auto"
    """`auto` is Triton on a GPU that passes its check, and the CPU kernels on a CPU. `reference` is plain PyTorch."""
    compile: bool | None = None
    """Compile the conformer layer with `torch.compile`. Default: true with the Triton kernels."""
    cuda_graphs: bool = True
    """With the Triton kernels, replay the encoder from CUDA graphs if launch overhead dominates and memory allows."""
    cache_gb: NonNegativeFloat = 10
    """The disk limit of the activation cache, which stores the output of frozen layers. If that needs more, it is
    recomputed at each step."""
    save_every_minutes: NonNegativeFloat = 20
    """The checkpoint interval. A checkpoint is also saved at each evaluation, if the disk keeps up."""
    report_to: Annotated[list[Literal["wandb", "tensorboard"]], BeforeValidator(ensure_list)] = []
    """Experiment trackers to log to: Weights & Biases or TensorBoard. Install the extra of that name."""

    @classmethod
    def load(
        cls, name_or_path: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None
    ) -> Self:
        """Load and validate a recipe.

        Args:
            name_or_path: A YAML file, the name of a built-in recipe such as "t4", or None for the defaults.
            overrides: Values by dotted key, such as `{"data.train": Path("corpus"), "stages.main.epochs": 3}`,
                applied in order. Strings are not parsed as YAML. A mapping replaces its whole section.

        Returns:
            The recipe, with the defaults filled in.

        Raises:
            DondoError: The file cannot be read, a key is unknown, a value is invalid, or `data.train` is not set.
        """
        return validate_config(cls, _load_recipe_config(name_or_path, (overrides or {}).items()))

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a validated copy with `overrides` applied. They and the errors are as in `Recipe.load`."""
        config = self.model_dump()
        for stage, stage_config in zip(self.stages, config["stages"], strict=True):
            if stage.data is not None:  # Inherited keys are left out, so that they follow an override of `data`.
                stage_config["data"] = stage.data.model_dump(exclude_unset=True)
        return validate_config(type(self), apply_overrides(config, overrides.items()))

    @model_validator(mode="after")
    def _resolve_stages(self) -> Self:
        for stage in self.stages:
            if stage.data is not None:
                # A stage inherits every key that it does not set, `dev` included, so scores compare across stages.
                stage_values = stage.data.model_dump(exclude_unset=True)
                stage.data = DataSection.model_construct(set(stage_values), **(self.data.model_dump() | stage_values))
            if not self.get_stage_data(stage).train:
                raise ValueError("data.train is not set. Set it in the recipe, or add the override data.train=PATH")
            if stage.pseudo_label and not self.get_stage_data(stage).unlabeled:
                raise ValueError(f"the stage {stage.name} has pseudo_label, and no audio to label. Set data.unlabeled")
        if not (self.model.teacher or any(stage.pseudo_label for stage in self.stages)):
            self._insert_self_training_stages()
        names = [stage.name.lower() for stage in self.stages]
        if len(set(names)) < len(names):
            raise ValueError(f"the stage names ({', '.join(names)}) are not unique. Give each stage its own name")
        return self

    def _insert_self_training_stages(self) -> None:
        """Repeat the main stage: of those with `data.unlabeled`, the last with the highest encoder learning rate."""
        candidates = [stage for stage in reversed(self.stages) if self.get_stage_data(stage).unlabeled]
        if main := max(candidates, key=lambda stage: (not stage.head_only, stage.learning_rate), default=None):
            index = self.stages.index(main) + 1
            self.stages[index:index] = [
                main.model_copy(update={"name": f"self-train-{number}", "pseudo_label": True}, deep=True)
                for number in range(1, SELF_TRAINING_ROUNDS + 1)
            ]

    def get_stage_data(self, stage: Stage) -> DataSection:
        """Return the `data` section that applies to `stage`."""
        return stage.data or self.data

    def is_streaming_after(self, index: int, is_base_streaming: bool) -> bool:
        """Whether the model is chunk-trained after stage `index`. An `index` of -1 means the base model."""
        settings = [stage.streaming for stage in self.stages[: index + 1] if stage.streaming is not None]
        return settings[-1] if settings else is_base_streaming

    def get_frozen_layer_count(self, stage: Stage, layer_count: int) -> int:
        """Return how many of the encoder's `layer_count` layers are frozen in `stage`."""
        if stage.head_only:
            return layer_count
        return self.model.frozen_layers if stage.frozen_layers is None else stage.frozen_layers


def load_config(name_or_path: str | os.PathLike[str] | None, overrides: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Read a recipe or study file and apply `overrides`, without validation. They may address the default stages."""
    return apply_overrides({"stages": _create_default_stages()} | read_config(name_or_path), overrides)


def load_recipe(path: Path | None = None, overrides: Sequence[str] = ()) -> Recipe:
    """`Recipe.load` with the overrides in command-line syntax, `key=value`."""
    return validate_config(Recipe, _load_recipe_config(path, parse_overrides(overrides)))


def _load_recipe_config(
    name_or_path: str | os.PathLike[str] | None, overrides: Iterable[tuple[str, Any]]
) -> dict[str, Any]:
    config = load_config(name_or_path, overrides)
    if "study" in config:
        raise DondoError(f"{name_or_path} describes a study. Run it with `dondo ablate`.")
    return config


# These keys affect speed, memory and logging but not the trained weights, so they may change when a run resumes.
OPERATIONAL_KEYS = (
    "output",
    "batch.accumulation",
    "batch.workers",
    "gradient_checkpointing",
    "kernels",
    "compile",
    "cuda_graphs",
    "cache_gb",
    "save_every_minutes",
    "report_to",
)
