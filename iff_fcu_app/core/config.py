"""The settings: their types, ranges and defaults. docs/reference.md describes each."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Final, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
)

# They choose a part of a site. No record holds them, since they name patients.
SELECTORS = ("patients", "images", "classes")
AUTO: Final = "auto"
SMALL_RESNET = "small-resnet"
MAX_CLASSES = MAX_SITES = 1000
MAX_RETRAINS = 30
MAX_IMAGES = 10_000_000

Seed = Annotated[int, Field(ge=0, le=2**32 - 1)]
Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(gt=0, le=10)]
Steps = Annotated[int, Field(ge=1, le=1_000_000)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Column = Annotated[str, Field(min_length=1)]
Mean = Annotated[float, Field(ge=-1000, le=1000)]
Deviation = Annotated[float, Field(gt=0, le=1000)]
Scaling = Literal["window", "min-max"]
FileFormat = Literal["isic2018", "rsna-ich", "folder", "table", "medmnist"]
DeviceName = Literal["auto", "cpu", "cuda"]
Augmentation = Literal["flip", "transpose", "brightness", "blur", "affine"]


def _number_or_auto(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(AUTO if isinstance(value, str) and value.strip().lower() == AUTO else value)
    except ValidationError as error:  # which complains of both
        raise ValueError(f"{error.errors()[0]['msg'].partition(',')[0]}, or auto") from None


OR_AUTO = WrapValidator(_number_or_auto)


def short_name(name: str) -> str:
    """Of a method or a Strategy. The user's own are FOLDER/module:Class, and may move."""
    return name.rpartition("/")[2]


def options_key(name: str) -> str:
    """Its table under `options`."""
    return name.rpartition(":")[2].lower()


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        validate_default=True,  # so that 40 is 40.0 before it is stored too: the cache's key holds its text
        allow_inf_nan=False,
        coerce_numbers_to_str=True,  # sites and classes may be called 1 and 2
        alias_generator=lambda name: name.rstrip("_").replace("_", "-"),  # a method's option may be lambda_
    )

    @field_validator("*", mode="before")
    @classmethod
    def _no_boolean_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        # pydantic would read `rounds = true` as 1.
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("it is not an on/off setting")
        return value


class DicomRules(BaseModel, frozen=True):
    """How a DICOM file's values become grey levels. A model keeps its own, for `predict`."""

    scaling: Scaling = "window"
    window_level: float = 40
    window_width: float = 80
    repair_rsna: bool = False


class DataSettings(Section):
    format: Literal["digits", FileFormat] = "digits"
    path: str = ""
    classes: tuple[str, ...] = Field(default=(), max_length=MAX_CLASSES)
    image_size: int = Field(default=32, ge=8, le=1024)
    dicom_scaling: Scaling = "window"
    window_level: float = Field(default=40, ge=-100_000, le=100_000)
    window_width: float = Field(default=80, ge=1, le=100_000)
    keep_groups: bool = True
    validation_share: float = Field(default=0.1, gt=0, le=0.4)
    test_share: float = Field(default=0.2, gt=0, le=0.5)
    max_images: int = Field(default=0, ge=0, le=MAX_IMAGES)
    per_class: int = Field(default=0, ge=0, le=MAX_IMAGES)
    skip_unreadable: bool = False
    path_column: Column = "path"
    label_column: Column = "label"
    site_column: Column = "site"
    group_column: Column = "group"
    split_column: Column = "split"

    @field_validator("classes")
    @classmethod
    def _each_class_once(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(classes)) < len(classes):
            raise ValueError("name each class once")
        return classes

    @property
    def dicom(self) -> DicomRules:
        return DicomRules(
            scaling=self.dicom_scaling,
            window_level=self.window_level,
            window_width=self.window_width,
            repair_rsna=self.format == "rsna-ich",
        )


class SiteSettings(Section):
    count: int = Field(default=5, ge=2, le=MAX_SITES)
    split: Literal["dirichlet", "iid", "column"] = "dirichlet"
    alpha: float = Field(default=1.0, ge=0.01, le=1e6)
    equal_size: bool = False
    min_size: int = Field(default=10, ge=1, le=MAX_IMAGES)
    public_share: float = Field(default=0, ge=0, le=0.5)
    seed: Seed = 0
    # Who takes part in a deployment. The cache's key holds the repr, and must not depend on this.
    names: tuple[str, ...] = Field(default=(), max_length=MAX_SITES, repr=False)

    @property
    def generated_names(self) -> tuple[str, ...]:
        """Empty when the data names its sites."""
        return () if self.split == "column" else tuple(f"site-{n}" for n in range(1, self.count + 1))


class OwnSite(SiteSettings):
    """As a deployed site sees them: all the data that it reads is its own."""

    name: str


class ModelSettings(Section):
    name: str = SMALL_RESNET
    path: str = ""
    pretrained: bool = False
    checkpoint: str = ""
    downgraded: str = ""
    mean: tuple[Mean, Mean, Mean] | None = None
    std: tuple[Deviation, Deviation, Deviation] | None = None


class TrainSettings(Section):
    rounds: int = Field(default=60, ge=1, le=10_000)
    local_steps: Steps = 20
    batch_size: int = Field(default=32, ge=2, le=4096)
    learning_rate: Rate = 1e-3
    schedule: Literal["constant", "cosine"] = "cosine"
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    weight_decay: Share = 0.0
    balance: Share = 0.0
    augment: tuple[Augmentation, ...] = ()
    weighting: Literal["samples", "equal"] = "samples"
    strategy: str = "fedavg"
    history: bool = True


class MarkerSettings(Section):
    sites: tuple[str, ...] | None = Field(default=None, max_length=MAX_SITES)
    share: float = Field(default=0.1, gt=0, le=0.25)


class UnlearnSettings(Section):
    site: str | tuple[str, ...] = ""  # the first
    patients: tuple[str, ...] | None = Field(default=None, max_length=10_000)
    images: str | None = None  # a file that lists them
    classes: tuple[str, ...] | None = Field(default=None, max_length=MAX_CLASSES)
    method: str = "iff-fcu"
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
    insist: bool = False

    @field_validator(*SELECTORS)
    @classmethod
    def _not_empty(cls, value: Any) -> Any:
        if value is not None and not value:
            raise ValueError("it is empty. Name what leaves or, to remove the whole site, leave this out")
        return value

    @field_validator("site", mode="wrap")
    @classmethod
    def _one_complaint(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("write a site's name, or a list of names") from None


class RecoverSettings(Section):
    rounds: Annotated[Annotated[int, Field(ge=0, le=10_000)] | Literal["auto"], OR_AUTO] = AUTO
    learning_rate: Rate | None = None


class TrainMoreSettings(Section):
    to_round: int = Field(default=0, ge=0, le=100_000)


class AuditSettings(Section):
    retrains: int = Field(default=0, ge=0, le=MAX_RETRAINS)
    rounds: int = Field(default=0, ge=0, le=10_000)
    utility_margin: float = Field(default=5, gt=0, le=20)
    min_count: int = Field(default=10, ge=1, le=1000)


class CompareSettings(Section):
    sites: tuple[str, ...] = Field(default=(), max_length=MAX_SITES)
    methods: tuple[str, ...] = Field(default=(), max_length=100)
    seeds: tuple[Seed, ...] = Field(default=(), max_length=100)
    vary: tuple[str, ...] = Field(default=(), max_length=5)


class ComputeSettings(Section):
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
    seed: Seed = 0
    data: DataSettings = DataSettings()
    sites: SiteSettings = SiteSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    marker: MarkerSettings = MarkerSettings()
    unlearn: UnlearnSettings = UnlearnSettings()
    recover: RecoverSettings = RecoverSettings()
    train_more: TrainMoreSettings = TrainMoreSettings()
    audit: AuditSettings = AuditSettings()
    compare: CompareSettings = CompareSettings()
    compute: ComputeSettings = ComputeSettings()
    options: dict[str, dict[str, JsonValue]] = {}  # each Strategy's class checks its own

    def table(self) -> dict[str, Any]:
        """The settings as nested plain values, under the keys that users write."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def flat(self) -> dict[str, Any]:
        table = self.table()
        table |= {f"options.{name}": keys for name, keys in table.pop("options").items()}
        return {"seed": table.pop("seed")} | {
            f"{section}.{key}": value for section, keys in table.items() for key, value in keys.items()
        }

    def changed(self, section: str, **values: object) -> "Settings":
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    @property
    def deployed(self) -> bool:
        """The sites are real SuperNodes."""
        return bool(self.compute.connection)

    @property
    def origin_rounds(self) -> int:
        """A checkpoint from elsewhere is Origin as it stands."""
        return 0 if self.model.checkpoint else self.train.rounds

    @property
    def recovery_rounds(self) -> int:
        """The most that there can be."""
        return max(3, self.train.rounds // 4) if self.recover.rounds == AUTO else self.recover.rounds

    @property
    def leaving(self) -> tuple[str, ...]:
        site = self.unlearn.site
        return (site,) * bool(site) if isinstance(site, str) else site

    def with_leaving(self, names: Sequence[str]) -> "Settings":
        """As a record holds them."""
        site = names[0] if len(names) == 1 else tuple(names) or ""
        return self.changed("unlearn", site=site, **dict.fromkeys(SELECTORS))

    def marker_sites(self, names: Sequence[str]) -> Sequence[str]:
        """Who plants a marker. The demo's preset must not bring that to real data, so the format decides."""
        if self.marker.sites is None:
            return names if self.data.format == "digits" and not self.model.checkpoint else ()
        return names if "*" in self.marker.sites else self.marker.sites

    def of_training(self) -> dict[str, Any]:
        """What a run folder is bound to. Where files lie may change: their digests are checked instead."""
        free = {"data.path", "model.path", "sites.names"}
        if self.sites.split == "column":
            free |= {"sites.count", "sites.alpha", "sites.equal-size", "sites.min-size", "sites.public-share"}
        own = f"options.{options_key(self.train.strategy)}."
        return {
            key: value
            for key, value in self.flat().items()
            if key.startswith(("seed", "data.", "sites.", "model.", "train.", "marker.", own))
            and key not in free
            and not key.endswith("-column")
        } | {"train.strategy": short_name(self.train.strategy)}
