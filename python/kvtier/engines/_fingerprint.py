"""Short names for weights on disk, which change when the weights do."""

import hashlib
import json
import os
from pathlib import Path

import kvtier


def digest_of(description: object) -> bytes:
    """Of anything that JSON can hold. Other objects stand for their repr."""
    return hashlib.sha256(json.dumps(description, sort_keys=True, default=repr).encode()).digest()


def _files(path: Path) -> list[Path]:
    """Hidden folders hold a downloader's or git's records, which change without the weights."""
    if not path.is_dir():
        return [path]
    found = []
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        found += [Path(folder, name) for name in names]
    return sorted(file for file in found if file.is_file())


def changed_since(path: Path, time_ns: int) -> bool:
    """If so, what was loaded after that time may not be what is there now."""
    files = _files(path)
    # A folder that is renamed, or a link that is replaced, changes no file.
    links = [place for place in [*files, path, *path.absolute().parents] if place.is_symlink()]
    times = [place.stat().st_ctime_ns for place in {path, *files}]
    return max(times + [link.lstat().st_ctime_ns for link in links]) > time_ns


def stamp_of(path: Path) -> bytes:
    """Reads no file. No write can keep a change time, but a copy has another."""
    return digest_of(
        [
            (str(file.relative_to(path)), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for file in _files(path)
            for stat in [file.stat()]
        ]
    )


def content_of(path: Path) -> bytes:
    """Reads every file."""
    digests = {}
    for file in _files(path):
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
        digests[str(file.relative_to(path))] = digest.hexdigest()
    return digest_of(digests)


def name_version(place: str, version: str) -> str:
    """Copies of a folder may lie anywhere, but models of a hub differ whatever their version."""
    return f"{'' if Path(place).exists() else place} version {version}"


def name_weights(place: str, commit: str | None, started_ns: int, options_name: str) -> str:
    """Of the weights that were loaded after `started_ns`, from a path or from a hub's `commit`."""
    path = Path(place)
    if path.exists() and not changed_since(path, started_ns):
        return stamp_of(path).hex()
    if not path.exists() and commit:
        return f"{place}@{commit}"
    cause = (
        "changed while the engine started" if path.exists() else "is no folder and has no commit"
    )
    raise kvtier.FailedPreconditionError(
        f"kvtier cannot tell which weights were loaded: {place} {cause}; start again, or name them "
        f'with "model_version" in {options_name}'
    )
