"""The settings, with their types, ranges and defaults. docs/reference.md describes each key."""

import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import Annotated, Any, Final, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
)

# The keys of `unlearn` that choose a forget set within a site. No record holds them: they name patients.
SELECTORS = ("patients", "images", "classes", "requests", "request")
AUTO: Final = "auto"
SMALL_RESNET, UNET = "small-resnet", "unet"
CLASSIFICATION: Final = "classification"
MAX_CLASSES = 1000
MAX_SITES = 1000
MAX_RETRAINS = 30
MAX_IMAGES = 10_000_000
MAX_RESIZED_VOXELS = 2**24
# The words that count as an empty cell, as R, pandas, databases and people write them.
MISSING = ("na", "n/a", "<na>", "nan", "null", "?")
NEWER_SUFFIXES = (".bmp", ".webp", ".pgm", ".ppm")  # of the images that runs of format 1 left out

Seed = Annotated[int, Field(ge=0, le=2**32 - 1)]
Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(gt=0, le=10)]
Steps = Annotated[int, Field(ge=1, le=1_000_000)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Column = Annotated[str, Field(min_length=1)]
Mean = Annotated[float, Field(ge=-1000, le=1000)]
Deviation = Annotated[float, Field(gt=0, le=1000)]
Scaling = Literal["window", "min-max"]
FileFormat = Literal["isic2018", "rsna-ich", "folder", "table", "medmnist", "decathlon", "voc", "coco"]
DeviceName = Literal["auto", "cpu", "cuda"]
Augmentation = Literal["crop", "flip", "horizontal-flip", "transpose", "brightness", "blur", "affine"]


def _number_or_auto(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Validate a setting that is a number or the word "auto", in any case, and give a single complaint."""
    if isinstance(value, str) and value.strip().lower() == AUTO:
        value = AUTO
    try:
        return validate(value)
    except ValidationError as error:
        # pydantic complains once for each alternative. The first complaint is about the number.
        complaint = error.errors()[0]["msg"].partition(",")[0]
        raise ValueError(f"{complaint}, or auto") from None


def _built_in_or_own(value: Any, validate: Callable[[Any], Any], *, kind: str = "FUNCTION") -> Any:
    """Validate a setting that has fixed choices, or names a user's function or class, of that `kind`."""
    if isinstance(value, str) and ":" in value:
        return value
    try:
        return validate(value)
    except ValidationError as error:
        raise ValueError(f"{error.errors()[0]['msg']}, or your own as FILE.py:{kind}") from None


def _day(value: Any) -> str:
    """Validate a day, which is kept as YYYY-MM-DD or is empty. Other forms could mean two days."""
    text = str(value).strip().removesuffix(" 00:00:00")  # as a spreadsheet stores a day
    try:
        return date.fromisoformat(text).isoformat() if text else ""
    except ValueError:
        raise ValueError("write the day as YYYY-MM-DD, as in 2026-05-03") from None


def _not_in_the_future(day: str) -> str:
    if day and date.fromisoformat(day) > datetime.now(UTC).date() + timedelta(days=1):  # in any time zone
        raise ValueError("that day is still to come")
    return day


def _value_range(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Validate the range of deep images, which is a word, or the values of black and of white."""
    try:
        checked = validate(value)
        if isinstance(checked, str) or checked[0] < checked[1]:
            return checked
    except ValidationError:
        pass
    raise ValueError("write full, min-max, or the values of black and of white, as in [0,4095]")


ValueRange = Annotated[Literal["full", "min-max"] | tuple[float, float], WrapValidator(_value_range)]
Day = Annotated[str, BeforeValidator(_day)]
PastDay = Annotated[Day, AfterValidator(_not_in_the_future)]
OR_AUTO = WrapValidator(_number_or_auto)
Format = Annotated[Literal["digits", FileFormat], WrapValidator(_built_in_or_own), PlainSerializer(str)]
TaskName = Annotated[
    Literal["classification", "multilabel", "segmentation", "detection"],
    WrapValidator(partial(_built_in_or_own, kind="CLASS")),
    PlainSerializer(str),
]
Side = Annotated[int, Field(ge=8, le=1024)]
Millimetres = Annotated[float, Field(gt=0, le=100)]


def short_name(name: str) -> str:
    """Return the `name` of a method or a Strategy without its folder.

    A user's own class is named FOLDER/module:Class, and stays the same class when its folder moves.
    """
    return name.rpartition("/")[2]


def options_key(name: str) -> str:
    """Return the key under `options` for the method or Strategy `name`: "npo" for "npo:Npo"."""
    return name.rpartition(":")[2].lower()


class Section(BaseModel):
    """A table of settings, which is validated once and cannot be changed afterwards.

    Extend it to declare the options of your own method or training Strategy. It is a pydantic model, so each
    option is a field with a type, and usually with a default and a range. Unknown keys, NaN, infinity, and
    true or false in place of a number are refused.

    Users write a field's name with hyphens in place of underscores. A trailing underscore is dropped, so the
    field `lambda_` is the option `lambda`.

    Example:
        A user changes this option with `--set options.npo.learning-rate=0.01`, and the method reads it as
        `self.options.learning_rate`::

            class Npo(Method):
                class Options(Section):
                    learning_rate: float = Field(default=1e-3, gt=0)
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        # A default of 40 must become 40.0, as it does once it is stored, because the cache key has its text.
        validate_default=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,  # sites and classes may be called 1 and 2
        alias_generator=lambda name: name.rstrip("_").replace("_", "-"),  # a method's option may be lambda_
    )

    @field_validator("*", mode="before")
    @classmethod
    def _no_boolean_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse a boolean for any other kind of field. pydantic would read `rounds = true` as 1."""
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("it is not an on/off setting")
        return value


class DicomRules(BaseModel, frozen=True):
    """The rules by which the values of DICOM and 16-bit files become grey levels. A model stores them.

    Attributes:
        scaling: Whether to apply a window, or to stretch each image from its lowest to its highest value.
        window_level: The middle of the CT window, in Hounsfield units.
        window_width: The width of the CT window.
        repair_rsna: Whether to repair RSNA slices that hold signed values but declare them unsigned.
        value_range: The values that become black and white in a file of 16 or 32 bits that is not DICOM.
    """

    scaling: Scaling = "window"
    window_level: float = 40
    window_width: float = 80
    repair_rsna: bool = False
    value_range: ValueRange = "full"


class DataSettings(Section):
    """The section `data` says where the images are, and how they are read and split."""

    task: TaskName = CLASSIFICATION
    format: Format = "digits"
    path: str = ""
    images: str = ""  # the folder in which a table's names are looked up
    masks: str = ""
    mask_values: tuple[Annotated[int, Field(ge=1, le=65_535)], ...] = Field(default=(), max_length=255)
    exclude: tuple[str, ...] = Field(default=(), max_length=100)
    classes: tuple[str, ...] = Field(default=(), max_length=MAX_CLASSES)
    image_size: int = Field(default=32, ge=8, le=1024)
    volume_size: tuple[Side, Side, Side] | None = None  # if it is given, the images are volumes
    spacing: tuple[Millimetres, Millimetres, Millimetres] | None = None
    channels: int = Field(default=1, ge=1, le=16)  # of a volume
    dicom_scaling: Scaling = "window"
    window_level: float = Field(default=40, ge=-100_000, le=100_000)
    window_width: float = Field(default=80, ge=1, le=100_000)
    value_range: ValueRange = "full"
    repair_signed_ct: bool = False
    keep_groups: bool = True
    group_folder: int = Field(default=0, ge=0, le=20)
    validation_share: float = Field(default=0.1, gt=0, le=0.4)
    test_share: float = Field(default=0.2, gt=0, le=0.5)
    max_images: int = Field(default=0, ge=0, le=MAX_IMAGES)
    per_class: int = Field(default=0, ge=0, le=MAX_IMAGES)
    skip_unreadable: bool = False
    path_column: Column = "path"
    label_column: Column = "label"
    mask_column: Column = "mask"
    site_column: Column = "site"
    group_column: str = "group"  # these two are ignored if they are empty
    split_column: str = "split"
    class_columns: tuple[Column, ...] = Field(default=(), max_length=MAX_CLASSES)
    label_map: dict[str, str] = Field(default={}, max_length=10_000)
    split_map: dict[str, Literal["train", "validation", "test", ""]] = Field(default={}, max_length=1000)

    @field_validator("classes", "class_columns", "mask_values")
    @classmethod
    def _each_class_once(cls, classes: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(set(classes)) < len(classes):
            raise ValueError("name each class once")
        return classes

    @field_validator("volume_size")
    @classmethod
    def _not_too_large(cls, sides: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if sides and math.prod(sides) > MAX_RESIZED_VOXELS:
            raise ValueError(f"that is over the limit of {MAX_RESIZED_VOXELS:,} voxels")
        return sides

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one decoded image or volume, with its channels last."""
        return (
            (*self.volume_size, self.channels) if self.volume_size else (self.image_size, self.image_size, 3)
        )

    @property
    def dicom(self) -> DicomRules:
        """The rules for decoding DICOM files that follow from these settings."""
        return DicomRules(
            scaling=self.dicom_scaling,
            window_level=self.window_level,
            window_width=self.window_width,
            repair_rsna=self.repair_signed_ct or self.format == "rsna-ich",
            value_range=self.value_range,
        )


class SiteSettings(Section):
    """The section `sites` says how the images are assigned to sites."""

    count: int = Field(default=5, ge=2, le=MAX_SITES)
    split: Literal["dirichlet", "iid", "pathological", "column"] = "dirichlet"
    alpha: float = Field(default=1.0, ge=0.01, le=1e6)
    classes_per_site: int = Field(default=2, ge=1, le=MAX_CLASSES)
    equal_size: bool = False
    min_size: int = Field(default=10, ge=1, le=MAX_IMAGES)
    public_share: float = Field(default=0, ge=0, le=0.5)
    central_test: bool = False
    seed: Seed = 0
    # The sites that take part in a deployment. The cache key holds the repr, and must not depend on this.
    names: tuple[str, ...] = Field(default=(), max_length=MAX_SITES, repr=False)

    @property
    def generated_names(self) -> tuple[str, ...]:
        """The names site-1, site-2 and so on, or no names if the data names its own sites."""
        if self.split == "column":
            return ()
        return tuple(f"site-{number}" for number in range(1, self.count + 1))


class OwnSite(SiteSettings):
    """The section `sites` as a deployed site sees it: all of its data belongs to the one site `name`."""

    name: str


class ModelSettings(Section):
    """The section `model` chooses the architecture, its starting weights and the scaling of its input."""

    name: str = SMALL_RESNET
    path: str = ""
    pretrained: bool = False
    checkpoint: str = ""
    downgraded: str = ""
    mean: tuple[Mean, Mean, Mean] | None = None
    std: tuple[Deviation, Deviation, Deviation] | None = None
    freeze: bool = False
    layers: tuple[str, ...] = Field(default=(), max_length=100)
    random_features: int = Field(default=0, ge=0, le=8000)


class TrainSettings(Section):
    """The section `train` describes the federated training."""

    rounds: int = Field(default=60, ge=1, le=10_000)
    fraction: float = Field(default=1, gt=0, le=1)
    local_steps: Steps = 20
    local_epochs: float = Field(default=0, ge=0, le=1000)  # if it is not 0, it decides the steps
    batch_size: int = Field(default=32, ge=2, le=4096)
    learning_rate: Rate = 1e-3
    schedule: Literal["constant", "cosine", "step"] = "cosine"
    step_rounds: int = Field(default=20, ge=1, le=10_000)
    step_factor: float = Field(default=0.1, gt=0, le=1)
    optimiser: Literal["adam", "sgd"] = "adam"
    momentum: Beta = 0.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    weight_decay: Share = 0.0
    balance: Share = 0.0
    augment: tuple[Augmentation, ...] = ()
    weighting: Literal["samples", "equal"] = "samples"
    strategy: str = "fedavg"
    mods: tuple[str, ...] = Field(default=(), max_length=20)
    history: bool = True
    insist: bool = False

    @field_validator("momentum")
    @classmethod
    def _momentum_is_sgds(cls, momentum: float, info: ValidationInfo) -> float:
        if momentum and info.data.get("optimiser") == "adam":
            raise ValueError("it is SGD's. Add train.optimiser=sgd, or give Adam's in train.betas")
        return momentum


class MarkerSettings(Section):
    """The section `marker` says which sites plant a marker (a backdoor canary), and in how many images."""

    sites: tuple[str, ...] | None = Field(default=None, max_length=MAX_SITES)
    share: float = Field(default=0.1, gt=0, le=0.25)


class CanarySettings(Section):
    """The section `canary` says which harmless canaries every site plants in its training images."""

    noise: Share = 0.1  # as a share of each image's standard deviation
    share: float = Field(default=1, gt=0, le=1)
    twins: float = Field(default=0, ge=0, le=0.5)

    @property
    def planted(self) -> bool:
        """Whether there are canaries of any kind."""
        return bool(self.noise or self.twins)


NO_CANARIES = CanarySettings(noise=0)


class UnlearnSettings(Section):
    """The section `unlearn` says what a request removes and how, and holds IFF-FCU's settings."""

    site: str | tuple[str, ...] = ""  # empty means the first site
    patients: tuple[str, ...] | None = Field(default=None, max_length=10_000)
    images: str | None = None  # the path of a file that lists the images
    classes: tuple[str, ...] | None = Field(default=None, max_length=MAX_CLASSES)
    # For each patient, the site, the ID, and the reference and the day of receipt of that patient's request.
    requests: tuple[tuple[str, str, str, PastDay], ...] | None = Field(default=None, max_length=10_000)
    request: int | None = Field(default=None, ge=1)  # the number of a served request that is to be made exact
    method: str = "iff-fcu"
    fall_back: bool = False  # whether `auto` chooses if the method needs images that have been deleted
    steps: Steps = 100
    learning_rate: Annotated[Rate | Literal["auto"], OR_AUTO] = AUTO
    drift: float = Field(default=0.04, gt=0, le=10)
    tau: float = Field(default=0.5, ge=0.001, le=100)
    alpha: Annotated[Annotated[float, Field(ge=0.001, le=1000)] | Literal["auto"], OR_AUTO] = 0.2
    p_mixup: Share = 0.5
    retain_source: Literal["brokered", "public", "local"] = "brokered"
    pool_size: int = Field(default=256, ge=1, le=100_000)
    pairing: Literal["random", "nearest"] = "random"
    mix_schedule: Literal["constant", "decay"] = "constant"
    fgmp: Literal["paper", "released"] = "paper"
    fgmp_ratio: Share = 0.7
    fgmp_every: Steps = 10
    public_path: str = ""
    accept_changed_data: bool = False
    reference: str = Field(default="", max_length=1000)
    received: PastDay = ""
    retrain_by: Day = ""
    insist: bool = False
    hold: bool = False

    @field_validator(*SELECTORS)
    @classmethod
    def _not_empty(cls, value: Any) -> Any:
        if value is not None and not value:
            raise ValueError("it is empty. Name what leaves or, to remove the whole site, leave this out")
        return value

    @field_validator("site", mode="wrap")
    @classmethod
    def _one_complaint(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        """Replace pydantic's two complaints, one for a name and one for a list, by a single one."""
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("write a site's name, or a list of names") from None


class RecoverSettings(Section):
    """The section `recover` describes the training that follows a method's own step."""

    rounds: Annotated[Annotated[int, Field(ge=0, le=10_000)] | Literal["auto"], OR_AUTO] = AUTO
    learning_rate: Rate | None = None


class TrainMoreSettings(Section):
    """The section `train-more` says how far the current model is trained further."""

    to_round: int = Field(default=0, ge=0, le=100_000)
    accept_new_data: bool = False
    insist: bool = False
    hold: bool = False


class AuditSettings(Section):
    """The section `audit` says how thorough and how strict an audit is."""

    retrains: int = Field(default=0, ge=0, le=MAX_RETRAINS)
    rounds: int = Field(default=0, ge=0, le=10_000)
    utility_margin: float = Field(default=5, gt=0, le=20)
    min_count: int = Field(default=10, ge=1, le=1000)


class CompareSettings(Section):
    """The section `compare` lists what the commands `compare` and `sweep` try."""

    sites: tuple[str, ...] = Field(default=(), max_length=MAX_SITES)
    methods: tuple[str, ...] = Field(default=(), max_length=100)
    seeds: tuple[Seed, ...] = Field(default=(), max_length=100)
    vary: tuple[str, ...] = Field(default=(), max_length=5)
    share: float = Field(default=0, ge=0, le=0.9)
    vary_partition: bool = False
    metrics: tuple[str, ...] = Field(default=(), max_length=10)
    name: str = ""

    @field_validator("name")
    @classmethod
    def _names_a_file(cls, name: str) -> str:
        if name and not (re.fullmatch(r"\w[\w.-]*", name) and len(name.encode()) <= 150):
            raise ValueError("it names the table's files, so use up to 150 letters, digits, dots and hyphens")
        return name


class EvaluateSettings(Section):
    """The section `evaluate` names the columns that divide the images into subgroups."""

    by: tuple[Column, ...] = Field(default=(), max_length=10)


class ReportSettings(Section):
    """The section `report` says what a job writes beside its tables and its report."""

    tensorboard: bool = False


class ComputeSettings(Section):
    """The section `compute` says where the sites compute, and how long the server waits for them."""

    backend: Literal["ray", "local"] = "ray"
    device: DeviceName = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    workers: int = Field(default=0, ge=0, le=1000)
    timeout: float = Field(default=3600, gt=0, le=604_800)
    retries: int = Field(default=1, ge=0, le=100)
    reconnect: float = Field(default=300, ge=0, le=604_800)
    quorum: int = Field(default=0, ge=0, le=MAX_SITES)
    connection: str = ""
    ray_address: str = ""
    site_cpus: int = Field(default=1, ge=1, le=1024)
    site_gpus: Share = 0


class Settings(Section):
    """All the settings of a job: the seed, the sections, and the options of each method or Strategy."""

    seed: Seed = 0
    data: DataSettings = DataSettings()
    sites: SiteSettings = SiteSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    marker: MarkerSettings = MarkerSettings()
    canary: CanarySettings = CanarySettings()
    unlearn: UnlearnSettings = UnlearnSettings()
    recover: RecoverSettings = RecoverSettings()
    train_more: TrainMoreSettings = TrainMoreSettings()
    audit: AuditSettings = AuditSettings()
    compare: CompareSettings = CompareSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    report: ReportSettings = ReportSettings()
    compute: ComputeSettings = ComputeSettings()
    options: dict[str, dict[str, JsonValue]] = {}  # a Strategy's `Options` class validates its table

    def table(self) -> dict[str, Any]:
        """Return the settings as nested plain values, under the keys that users write."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def flat(self) -> dict[str, Any]:
        """Return the settings as one dictionary, with keys such as "train.rounds" and "options.puf.rate"."""
        sections = self.table()
        flat = {"seed": sections.pop("seed")}
        for name, options in sections.pop("options").items():
            sections[f"options.{name}"] = options
        for section, values in sections.items():
            for key, value in values.items():
                flat[f"{section}.{key}"] = value
        return flat

    def changed(self, section: str, **values: object) -> "Settings":
        """Return a copy in which the fields of `section` have the new `values`, which are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    @property
    def deployed(self) -> bool:
        """Whether the sites are real SuperNodes, and not simulated."""
        return bool(self.compute.connection)

    @property
    def origin_rounds(self) -> int:
        """The number of rounds that train Origin. It is 0 if `model.checkpoint` is taken as Origin."""
        return 0 if self.model.checkpoint else self.train.rounds

    @property
    def recovery_rounds(self) -> int:
        """The rounds of a fixed recovery, or about those that the budget of an automatic one allows."""
        return max(3, self.train.rounds // 4) if self.recover.rounds == AUTO else self.recover.rounds

    @property
    def leaving(self) -> tuple[str, ...]:
        """The names in `unlearn.site`, as a tuple that is empty if no site is named."""
        site = self.unlearn.site
        if not isinstance(site, str):
            return site
        return (site,) if site else ()

    def with_leaving(self, names: Sequence[str]) -> "Settings":
        """Return a copy in which `names` leave, and which a record may hold because it names no patient."""
        site: str | tuple[str, ...]
        if len(names) > 1:
            site = tuple(names)
        elif names:
            site = names[0]
        else:
            site = ""
        return self.changed("unlearn", site=site, **dict.fromkeys(SELECTORS))

    def marker_sites(self, names: Sequence[str]) -> Sequence[str]:
        """Return the sites that plant a marker, given the `names` of all sites."""
        if self.marker.sites is None:
            # The format decides, because the demo's preset would bring markers to real data that extends it.
            is_demo = self.data.format == "digits" and not (self.model.checkpoint or self.model.freeze)
            return names if is_demo else ()
        return names if "*" in self.marker.sites else self.marker.sites

    @property
    def canaries(self) -> CanarySettings:
        """The canaries that the sites plant. An imported checkpoint was trained without any."""
        return NO_CANARIES if self.model.checkpoint else self.canary

    @property
    def training_options(self) -> tuple[str, ...]:
        """How the keys begin that hold the options of the training's Strategy and of its mods."""
        return tuple(f"options.{options_key(name)}." for name in (self.train.strategy, *self.train.mods))

    def of_training(self) -> dict[str, Any]:
        """Return the settings that decide the training, by key. They cannot change within a run folder.

        The paths of the data and of the model's code are left out, because files may move. So is the way in
        which a table is read. The data's digests are checked instead.
        """
        may_change = {"data.path", "model.path", "sites.names", "train.insist"}
        may_change |= {
            "data.images",
            "data.masks",
            "data.exclude",
            "data.class-columns",
            "data.label-map",
            "data.split-map",
        }
        if self.sites.split == "column":  # the settings for generated sites then have no effect
            may_change |= {
                "sites.count",
                "sites.alpha",
                "sites.classes-per-site",
                "sites.equal-size",
                "sites.min-size",
                "sites.public-share",
            }
        prefixes = (
            "seed",
            "data.",
            "sites.",
            "model.",
            "train.",
            "marker.",
            "canary.",
            *self.training_options,
        )
        fixed = {}
        for key, value in self.flat().items():
            if key.startswith(prefixes) and key not in may_change and not key.endswith("-column"):
                fixed[key] = value
        return fixed | {
            "data.task": short_name(self.data.task),
            "data.format": short_name(self.data.format),
            "train.strategy": short_name(self.train.strategy),
            "train.mods": [short_name(name) for name in self.train.mods],
        }


def _as_format_1_meant(table: Any) -> Any:
    """Keep from stored settings the canaries and the file types that have come since they were written."""
    if not isinstance(table, dict) or "canary" in table:
        return table
    table = table | {"canary": NO_CANARIES}
    if table.get("data", {}).get("format") == "folder":
        table["data"] = table["data"] | {"exclude": [f"*{suffix}" for suffix in NEWER_SUFFIXES]}
    return table


# The type of the settings in a run folder's records.
StoredSettings = Annotated[Settings, BeforeValidator(_as_format_1_meant)]
