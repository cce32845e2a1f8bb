"""Defines the settings that a real site decides for itself. docs/deployment.md describes each key."""

import os
from pathlib import Path
from typing import Self

from pydantic import Field, field_validator

from iff_fcu_app.core.config import (
    MAX_IMAGES,
    Column,
    DeviceName,
    Format,
    OwnSite,
    Scaling,
    Section,
    Settings,
    short_name,
)
from iff_fcu_app.core.config_io import typed_path
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.seeds import short_hash
from iff_fcu_app.core.sites import SiteRegistry

PATHS = {"data_path", "images_path", "masks_path", "public_path", "code_path", "state_path"}
# The site decides how its files are read, and can refuse what is done to the images.
READING = {"path_column", "label_column", "mask_column", "group_column", "split_column"}
PREPROCESSING = {"image_size", "dicom_scaling", "window_level", "window_width"}


class NodeConfig(Section):
    """A real site's own settings. Where one is None, the run's setting holds.

    Attributes:
        site: The site's name.
        data_path: The file or folder of the site's images.
        images_path: The folder in which the names in the site's table are looked up.
        masks_path: The folder of the site's masks.
        share_images: The most training images that the site sends as mixup samples for one request.
        share_labels: Whether those images may go with their labels, if a user's method asks for that.
        share_columns: The columns of its table by which `evaluate` may form subgroups, one on each line.
        public_path: The site's folder of public images.
        code_path: The site's folder with copies of the operator's own model, method or Strategy.
        approved_code: What else the site will run, separated by spaces: the digests of other releases, and
            the names of installed modules.
        state_path: The folder of what the site must not lose: its assignments, its requests and its log.
        data_format: How the site's files are read.
        path_column: The header of a table's column of image paths.
        label_column: The header of its column of classes.
        mask_column: The header of its column of masks.
        group_column: The header of its column of patients or lesions.
        split_column: The header of its column of splits.
        image_size: The `data.image-size` that the site insists on.
        dicom_scaling: The `data.dicom-scaling` that the site insists on.
        window_level: The `data.window-level` that the site insists on.
        window_width: The `data.window-width` that the site insists on.
        device: The device on which the site computes.
        threads: The number of threads with which it computes, or 0 for all cores.
    """

    site: str = Field(min_length=1)
    data_path: str = Field(min_length=1)
    images_path: str = ""
    masks_path: str = ""
    share_images: int = Field(default=0, ge=0, le=MAX_IMAGES)
    share_labels: bool = False
    share_columns: str = ""
    public_path: str = ""
    code_path: str = ""
    approved_code: str = ""
    state_path: str = ""
    data_format: Format | None = None
    path_column: Column | None = None
    label_column: Column | None = None
    mask_column: Column | None = None
    group_column: Column | None = None
    split_column: Column | None = None
    image_size: int | None = None
    dicom_scaling: Scaling | None = None
    window_level: float | None = None
    window_width: float | None = None
    device: DeviceName | None = None
    threads: int = Field(default=0, ge=0, le=1024)

    @field_validator("data_format")
    @classmethod
    def _not_the_demo(cls, data_format: str | None) -> str | None:
        if data_format == "digits":
            raise ValueError("a real site reads its own images, and not the demo's")
        return data_format

    @field_validator("approved_code", "share_columns", mode="before")
    @classmethod
    def _as_one_text(cls, value: object) -> object:
        return "\n".join(map(str, value)) if isinstance(value, list) else value  # Flower passes on no list

    @property
    def state(self) -> Path:
        """The folder in `state_path` or, if that is empty, one among the user's own state."""
        user_state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
        return Path(self.state_path or user_state / "iff-fcu" / short_hash(self.site))

    def with_own_folder(self, site_registry: SiteRegistry) -> SiteRegistry:
        """Return `site_registry` with this site's folder for that run, whatever the server has put in."""
        return site_registry.model_copy(
            update={"folder": str(self.state / "runs" / site_registry.run_id), "inline": ""}
        )

    def paths(self) -> dict[str, str]:
        """Return the paths that are set, by their keys as the file spells them, such as `data-path`."""
        return {key: text for key, text in self.model_dump(include=PATHS, by_alias=True).items() if text}

    def anchored(self, folder: Path) -> Self:
        """Return a copy in which each relative path starts at `folder`. Backslashes count as slashes."""
        anchored_paths = {}
        for key, text in self.paths().items():
            path = typed_path(text.replace("\\", "/"))
            anchored_paths[key.replace("-", "_")] = str(folder / path)
        return self.model_copy(update=anchored_paths)

    def applied_to(self, settings: Settings) -> Settings:
        """Return the server's `settings` with this site's own choices, and its paths to data and code.

        Raises:
            InputError: The site insists on other preprocessing than the run has.
        """
        differing = []
        for key, at_site in self.model_dump(include=PREPROCESSING, exclude_none=True).items():
            in_run = getattr(settings.data, key)
            if at_site != in_run:
                differing.append(f"{key.replace('_', '-')} = {at_site!r} (the run has {in_run!r})")
        if differing:
            raise InputError(
                f"Its node config asks for other preprocessing: {', '.join(differing)}. "
                "Agree on one, and change the node config or the run's settings."
            )
        reading = self.model_dump(include=READING, exclude_none=True)
        sites = OwnSite.model_validate({"name": self.site, "split": "column", "seed": settings.sites.seed})
        return (
            settings.model_copy(update={"sites": sites})
            .changed(
                "data",
                path=self.data_path,
                images=self.images_path,
                masks=self.masks_path,
                task=short_name(settings.data.task),
                format=self.data_format or short_name(settings.data.format),
                **reading,
            )
            .changed("data", site_column="site")  # which makes that column optional
            .changed("model", path=self.code_path)
            .changed("train", strategy=short_name(settings.train.strategy))
            .changed("train", mods=tuple(map(short_name, settings.train.mods)))
            .changed("compare", metrics=tuple(map(short_name, settings.compare.metrics)))
            .changed("unlearn", method=short_name(settings.unlearn.method), public_path=self.public_path)
            .changed("compute", device=self.device or settings.compute.device)
        )
