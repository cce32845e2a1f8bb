"""What a deployed site says for itself. docs/deployment.md describes each key."""

from pathlib import Path
from typing import Self

from pydantic import Field

from iff_fcu_app.core.config import (
    MAX_IMAGES,
    Column,
    DeviceName,
    FileFormat,
    OwnSite,
    Scaling,
    Section,
    Settings,
    short_name,
)
from iff_fcu_app.core.config_io import typed_path
from iff_fcu_app.core.errors import InputError

PATHS = {"data_path", "public_path", "code_path"}
# The site decides how its files are read, and can refuse what is done to the images.
READING = {"path_column", "label_column", "group_column", "split_column"}
PREPROCESSING = {"image_size", "dicom_scaling", "window_level", "window_width"}


class NodeConfig(Section):
    site: str = Field(min_length=1)
    data_path: str = Field(min_length=1)
    share_images: int = Field(default=0, ge=0, le=MAX_IMAGES)
    public_path: str = ""
    code_path: str = ""
    data_format: FileFormat | None = None
    path_column: Column | None = None
    label_column: Column | None = None
    group_column: Column | None = None
    split_column: Column | None = None
    image_size: int | None = None
    dicom_scaling: Scaling | None = None
    window_level: float | None = None
    window_width: float | None = None
    device: DeviceName | None = None
    threads: int = Field(default=0, ge=0, le=1024)

    def paths(self) -> dict[str, str]:
        return {key: text for key, text in self.model_dump(include=PATHS, by_alias=True).items() if text}

    def anchored(self, folder: Path) -> Self:
        paths = {key.replace("-", "_"): typed_path(p.replace("\\", "/")) for key, p in self.paths().items()}
        return self.model_copy(update={key: str(folder / path) for key, path in paths.items()})

    def applied_to(self, settings: Settings) -> Settings:
        """The server's settings, with none of its paths."""
        if differing := [
            f"{key.replace('_', '-')} = {own!r} (the run has {getattr(settings.data, key)!r})"
            for key, own in self.model_dump(include=PREPROCESSING, exclude_none=True).items()
            if own != getattr(settings.data, key)
        ]:
            raise InputError(
                f"Its node config asks for other preprocessing: {', '.join(differing)}. "
                "Agree on one, and change the node config or the run's settings."
            )
        reading = self.model_dump(include=READING, exclude_none=True)
        sites = OwnSite.model_validate({"name": self.site, "split": "column", "seed": settings.sites.seed})
        return (
            settings.model_copy(update={"sites": sites})
            .changed("data", path=self.data_path, format=self.data_format or settings.data.format, **reading)
            .changed("data", site_column="site")  # which makes that column optional
            .changed("model", path=self.code_path)
            .changed("train", strategy=short_name(settings.train.strategy))
            .changed("unlearn", method=short_name(settings.unlearn.method), public_path=self.public_path)
            .changed("compute", device=self.device or settings.compute.device)
        )
