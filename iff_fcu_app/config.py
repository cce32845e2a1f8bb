"""The settings: their types, ranges and defaults. docs/settings.md describes each."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

# Named, not imported: settings are checked without loading Flower, and on sites as well as the server.
METHODS = {
    "iff-fcu": "strategies.iff_fcu:IffFcu",
    "fcu": "strategies.fcu:Fcu",
    "finetune": "strategies.finetune:Finetune",
    "retrain": "strategies.retrain:Retrain",
}
SMALL_RESNET = "small-resnet"

Seed = Annotated[int, Field(ge=0, le=2**32 - 1)]
Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(gt=0, le=10)]
Steps = Annotated[int, Field(ge=1, le=1_000_000)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Augmentation = Literal["flip", "transpose", "brightness", "blur", "affine"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        alias_generator=lambda name: name.replace("_", "-"),
    )

    @field_validator("*", mode="before")
    @classmethod
    def _no_boolean_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        # pydantic would read `rounds = true` as 1.
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("it is not an on/off setting")
        return value


class DataSettings(Section):
    format: Literal["digits", "isic2018"] = "digits"
    path: str = ""
    image_size: int = Field(default=32, ge=8, le=1024)
    keep_groups: bool = True
    validation_share: float = Field(default=0.1, gt=0, le=0.4)
    test_share: float = Field(default=0.2, gt=0, le=0.5)
    max_images: int = Field(default=0, ge=0, le=10_000_000)


class SiteSettings(Section):
    count: int = Field(default=5, ge=2, le=1000)
    split: Literal["dirichlet", "iid"] = "dirichlet"
    alpha: float = Field(default=1.0, ge=0.01, le=1e6)
    equal_size: bool = False
    min_size: int = Field(default=10, ge=1, le=10_000_000)
    seed: Seed = 0

    @property
    def names(self) -> list[str]:
        return [f"site-{number}" for number in range(1, self.count + 1)]


class ModelSettings(Section):
    name: str = SMALL_RESNET
    pretrained: bool = False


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


class UnlearnSettings(Section):
    site: str = "site-1"
    method: str = "iff-fcu"
    steps: Steps = 100
    learning_rate: Rate = 3e-4
    tau: float = Field(default=0.5, ge=0.001, le=100)
    alpha: float = Field(default=0.2, ge=0.001, le=1000)
    p_mixup: Share = 0.5
    retain_source: Literal["brokered"] = "brokered"
    pool_size: int = Field(default=256, ge=1, le=100_000)
    fgmp: Literal["paper", "released"] = "paper"
    fgmp_ratio: Share = 0.7
    fgmp_every: Steps = 10


class RecoverSettings(Section):
    rounds: int = Field(default=5, ge=0, le=10_000)
    learning_rate: Rate | None = None


class AuditSettings(Section):
    retrains: int = Field(default=0, ge=0, le=100)


class ComputeSettings(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    workers: int = Field(default=0, ge=0, le=1000)
    timeout: float = Field(default=3600, gt=0, le=604_800)


class Settings(Section):
    seed: Seed = 0
    data: DataSettings = DataSettings()
    sites: SiteSettings = SiteSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    unlearn: UnlearnSettings = UnlearnSettings()
    recover: RecoverSettings = RecoverSettings()
    audit: AuditSettings = AuditSettings()
    compute: ComputeSettings = ComputeSettings()

    def table(self) -> dict[str, Any]:
        """The settings as nested plain values, under the keys that users write."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def flat(self) -> dict[str, Any]:
        table = self.table()
        return {"seed": table.pop("seed")} | {
            f"{section}.{key}": value for section, keys in table.items() for key, value in keys.items()
        }

    def of_training(self) -> dict[str, Any]:
        """What a run folder is bound to. The data may move: its digest is checked instead of its path."""
        sections = ("seed", "data.", "sites.", "model.", "train.")
        return {k: v for k, v in self.flat().items() if k.startswith(sections) and k != "data.path"}

    def of_request(self) -> dict[str, Any]:
        return {k: v for k, v in self.flat().items() if k.startswith(("unlearn.", "recover."))}
