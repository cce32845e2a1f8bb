"""The hash chain that makes a run folder tamper-evident. docs/records.md describes it.

Each change to a record adds a signed link. A link holds the hash of the link before it, the hashes of the
current model before and after it, and the hash of a listing of all records and models. Only the newest
listing is kept, because the hash of a record from before a purge would let someone guess what the purge has
erased.
"""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from pathlib import Path, PurePosixPath

from pydantic import BaseModel

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store import signing
from iff_fcu_app.core.store.files import RESTORE, file_digest, now, reading, write_bytes, writing

CHAIN, PUBLIC_KEY = "chain", "public-key.pem"
DELETED = "deleted"  # a folder is moved here in one step, before its files are deleted one by one
MODEL, HEAD_RECORD, RESULT = "model.safetensors", "head.json", "result.json"
# These folders lie inside the checkpoint folder that they derive from, so that they are purged with it. What
# they hold never becomes the current model, and is not on record.
TRIALS, ORIGINS = "trials", "origins"
RECORDS = ("request.json", "training.json", RESULT)
AT_THE_TOP = ("manifest.json", "model.json", "initial.safetensors", "assignments.json")


class BrokenChainError(InputError):
    """A run folder is not as its chain has recorded it."""


class Link(BaseModel, frozen=True):
    """One change to a run folder.

    Attributes:
        number: Its place in the chain, from 1.
        time: When it was made, in UTC.
        event: What happened, in words.
        subject: The file that was written or the folder that was deleted, relative to the run folder.
        previous: The SHA-256 of the file of the link before it.
        model_before: The SHA-256 of the current model before the change.
        model_after: The SHA-256 of the current model after it.
        listing: The SHA-256 of the listing of all records and models after it.
        key: The public key that has signed it, in hex.
        signature: The signature of all the other fields, in hex.
    """

    number: int
    time: datetime
    event: str
    subject: str
    previous: str | None
    model_before: str | None
    model_after: str | None
    listing: str
    key: str
    signature: str


class Chain:
    """The chain of one run folder.

    Args:
        root: The run folder.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / CHAIN
        self._next = self.folder / "next.json"  # a link whose change is under way

    @classmethod
    def covering(cls, path: Path) -> "Chain | None":
        """Return the chain that has the file at `path` on record, if any does."""
        for folder in path.parents:
            if (folder / "manifest.json").exists():
                return cls(folder) if cls(folder).begun else None
            if folder.name == TRIALS:
                break
        return None

    @property
    def begun(self) -> bool:
        """Whether the chain has a link."""
        return bool(self._files())

    def links(self) -> list[Link]:
        """Return all links, after checking their signatures, and that each follows the one before it.

        Raises:
            BrokenChainError: A link is missing, or has been changed.
        """
        links: list[Link] = []
        previous = None
        for number, file in enumerate(self._files(), 1):
            if file not in (self._link_file(number), self._next):
                raise self._broken(number, f"{self._link_file(number)} is missing")
            link = self._read(file, number)
            if (link.number, link.previous) != (number, previous):
                raise self._broken(number, f"{file} does not follow the link before it")
            previous = file_digest(file)
            links.append(link)
        return links

    def check(self, models: bool = True, only: Iterable[str] = ()) -> list[Link]:
        """Check the links and every file that they have on record, and return the links.

        Args:
            models: Whether to check the models too, which takes longer.
            only: If given, the files to check.

        Raises:
            BrokenChainError: A link or a file has been changed, added or lost.
        """
        for _ in range(3):  # a job may add a link meanwhile
            try:
                return self._check(models, set(only))
            except BrokenChainError as error:
                fault = error
        raise fault

    def last_digest(self) -> str:
        """Return the SHA-256 of the last link, which stands for the whole record."""
        return file_digest(self._files()[-1])

    def missing_models(self) -> list[str]:
        """Return the models that are on record, and whose files are gone."""
        listing = self._listing(self.links()[-1])
        return [name for name in listing if name.endswith(MODEL) and not (self.root / name).exists()]

    def write(
        self, path: Path, content: bytes, event: str, beside: Iterable[Path] = (), promotes: bool = False
    ) -> None:
        """Replace a file and add its link, so that an interruption leaves both or neither.

        Args:
            path: The file.
            content: What it is to hold.
            event: What this change means, in words.
            beside: Files that are written already, and go on record with this one if they exist.
            promotes: Whether the run's model.safetensors becomes the current model with this change.
        """
        added = {self._name(file): file_digest(file) for file in beside if file.exists()}
        added[self._name(path)] = hashlib.sha256(content).hexdigest()
        self._add_link(path, event, promotes, lambda files: files | added, lambda: write_bytes(path, content))

    def delete(self, folder: Path, event: str, promotes: bool = False) -> None:
        """Delete a `folder` and add its link. `event` and `promotes` are as in `write`."""
        prefix, doomed = f"{self._name(folder)}/", self.folder / DELETED

        def others(files: dict[str, str]) -> dict[str, str]:
            return {name: digest for name, digest in files.items() if not name.startswith(prefix)}

        shutil.rmtree(doomed, ignore_errors=True)
        self._add_link(folder, event, promotes, others, lambda: folder.rename(doomed))
        shutil.rmtree(doomed)

    def files_to_cover(self) -> Iterator[Path]:
        """Yield the records and the models that the folder holds now."""
        yield from (self.root / name for name in AT_THE_TOP if (self.root / name).exists())
        yield from self.root.glob("purges/*.json")
        yield from self.root.glob("exports/[0-9][0-9][0-9][0-9].json")
        for top in ("origin", "requests", "retrains"):
            for folder, subfolders, names in os.walk(self.root / top):
                subfolders[:] = sorted(set(subfolders) - {TRIALS, ORIGINS, "history"})
                covered = (*RECORDS, MODEL, HEAD_RECORD) if RESULT in names else RECORDS
                yield from (Path(folder, name) for name in covered if name in names)

    def _check(self, models: bool, only: set[str]) -> list[Link]:
        links = self.links()
        if not links:
            raise self._broken(1, f"{self._link_file(1)} is missing")
        listing = self._listing(links[-1])
        present = {self._name(path) for path in self.files_to_cover()}
        for name in sorted(only or listing.keys() | present):
            if name not in listing:
                fault = "is not on record"
            elif name not in present:
                fault = "" if _may_go(name) else "is missing"
            elif name.endswith(".safetensors") and not models:
                continue
            else:
                with reading(self.root / name):
                    is_intact = file_digest(self.root / name) == listing[name]
                fault = "" if is_intact else "is damaged, or has been changed"
            if fault:
                # A model goes on record with the result beside it.
                subjects = (name, str(PurePosixPath(name).with_name(RESULT)))
                about = [link for subject in subjects for link in links[::-1] if link.subject == subject]
                link = about[0] if about else links[0] if name in listing else links[-1]
                raise self._broken(link.number, f"{self.root / name} {fault}", link.event)
        return links

    def _add_link(
        self,
        subject: Path,
        event: str,
        promotes: bool,
        update: Callable[[dict[str, str]], dict[str, str]],
        change: Callable[[], object],
    ) -> None:
        """Write the link aside, make the `change`, and then put the link in its place."""
        files = self._files()
        if files and files[-1] == self._next:  # an interrupted job has made its change
            files[-1] = self._next.rename(self._link_file(len(files)))
        self._next.unlink(missing_ok=True)
        last = self._read(files[-1], len(files)) if files else None
        on_record = self._listing(last) if last else {}
        kept = {
            name: digest
            for name, digest in on_record.items()
            if not _may_go(name) or (self.root / name).exists()
        }
        # The salt makes the listing's hash useless once the listing itself is deleted.
        listing = json.dumps({"salt": secrets.token_hex(16), "files": update(kept)}, indent=1).encode()
        key = signing.private_key()
        model_before = last.model_after if last else None
        fields: dict[str, object] = {
            "number": len(files) + 1,
            "time": now().isoformat(),
            "event": event,
            "subject": self._name(subject),
            "previous": file_digest(files[-1]) if files else None,
            "model_before": model_before,
            "model_after": file_digest(self.root / MODEL) if promotes else model_before,
            "listing": hashlib.sha256(listing).hexdigest(),
            "key": key.public_key().public_bytes_raw().hex(),
        }
        listing_file = self._listing_file(str(fields["listing"]))
        write_bytes(listing_file, listing)
        signed = fields | {"signature": key.sign(_canonical(fields)).hex()}
        write_bytes(self._next, json.dumps(signed, indent=1).encode() + b"\n")
        with writing(subject):
            change()
            self._next.rename(self._link_file(len(files) + 1))
        for older in set(self.folder.glob("*files-*")) - {listing_file}:
            older.unlink()
        if not (last and last.key == fields["key"] and (self.root / PUBLIC_KEY).exists()):
            write_bytes(self.root / PUBLIC_KEY, signing.as_pem(str(fields["key"])))

    def _files(self) -> list[Path]:
        """Return the links' files in order, with the one that was set aside if its change has been made."""
        files = sorted(self.folder.glob("[0-9]" * 6 + ".json"))
        if self._next.exists():
            link = self._read(self._next, len(files) + 1)
            subject = self.root / link.subject
            found = file_digest(subject) if subject.is_file() else "a folder" if subject.exists() else None
            if found == self._listing(link).get(link.subject):
                files.append(self._next)
        return files

    def _read(self, file: Path, number: int) -> Link:
        """Return the link in `file`, which should have this `number`, after checking its signature."""
        try:
            fields = json.loads(file.read_bytes())
            link = Link.model_validate(fields)
            del fields["signature"]
            if signing.is_signed(_canonical(fields), bytes.fromhex(link.signature), link.key):
                return link
        except (ValueError, FileNotFoundError):
            pass
        raise self._broken(number, f"{file} is damaged, or has been changed")

    def _listing(self, link: Link) -> dict[str, str]:
        """Return the SHA-256 of each file that is on record after `link`, which must be the last one."""
        file = self._listing_file(link.listing)
        try:
            content = file.read_bytes()
        except FileNotFoundError:
            raise self._broken(link.number, f"later links, or {file}, are missing", link.event) from None
        if hashlib.sha256(content).hexdigest() != link.listing:
            raise self._broken(link.number, f"{file} is damaged, or has been changed", link.event)
        files: dict[str, str] = json.loads(content)["files"]
        return files

    def _broken(self, number: int, fault: str, event: str = "") -> BrokenChainError:
        about = f" ({event})" if event else ""
        return BrokenChainError(f"The run's record is broken at link {number}{about}: {fault}. {RESTORE}")

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _link_file(self, number: int) -> Path:
        return self.folder / f"{number:06}.json"

    def _listing_file(self, digest: str) -> Path:
        return self.folder / f"files-{digest[:16]}.json"


def write_on_record(
    path: Path, content: bytes, event: str, beside: Iterable[Path] = (), promotes: bool = False
) -> None:
    """Write a file as `Chain.write` does, or plainly if no chain covers it."""
    if chain := Chain.covering(path):
        chain.write(path, content, event, beside, promotes)
    else:
        write_bytes(path, content)


def _may_go(name: str) -> bool:
    """Return whether the file `name` may be deleted: an earlier model, or what an audit can make again."""
    return name.endswith((MODEL, HEAD_RECORD)) or name.startswith("retrains/") or "/after-" in name


def _canonical(fields: dict[str, object]) -> bytes:
    return json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()
