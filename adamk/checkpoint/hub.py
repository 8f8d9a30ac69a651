"""A checkpoint on the model hub, pinned to one commit. Only `download` fetches more than metadata and small files."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from adamk.artifact.record import WeightFile
from adamk.cache import recall, remember
from adamk.checkpoint.folder import Folder
from adamk.checkpoint.tensors.headers import StoredTensor, parse_header
from adamk.errors import InputError, UnavailableError


@dataclass(frozen=True)
class Repository:
    hub_id: str
    commit: str
    snapshot: Path
    """The commit's folder in the hub's cache. It holds what has been downloaded so far."""
    listing: Mapping[str, tuple[int, str | None]]
    """Each file's size and, for a large file, what the hub gives as its SHA-256."""

    @property
    def label(self) -> str:
        return self.hub_id

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self.listing)

    def json(self, name: str) -> dict[str, Any]:
        return self.download([name]).json(name)

    def header(self, name: str) -> dict[str, StoredTensor]:
        key = ("header", self.hub_id, self.commit, name)
        if (header := recall(*key)) is None:
            if (self.snapshot / name).exists():
                return Folder(self.snapshot).header(name)
            with _reaching(self.hub_id, self.commit):
                found = HfApi().parse_safetensors_file_metadata(self.hub_id, name, revision=self.commit)
            header = {
                tensor: {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": entry.data_offsets}
                for tensor, entry in found.tensors.items()
            }
            remember(header, *key)
        return parse_header(header, name, self.listing[name][0], f"{self.hub_id}/{name}")

    def content(self, tensor: StoredTensor) -> bytes:
        if (self.snapshot / tensor.file).exists():
            return Folder(self.snapshot).content(tensor)
        key = ("content", self.hub_id, self.commit, tensor.file, tensor.offset, tensor.size)
        if (content := recall(*key)) is None:
            url = hf_hub_url(self.hub_id, tensor.file, revision=self.commit)
            headers = build_hf_headers() | {"Range": f"bytes={tensor.offset}-{tensor.offset + tensor.size - 1}"}
            with _reaching(self.hub_id, self.commit):
                hf_raise_for_status(response := get_session().get(url, headers=headers))
                if len(response.content) != tensor.size:
                    raise OSError(f"it sent {len(response.content):,} bytes of {tensor.file} for {tensor.size}")
            remember(content := response.content.hex(), *key)
        return bytes.fromhex(content)

    def hashes(self, names: Sequence[str]) -> dict[str, WeightFile]:
        # The hub lists no SHA-256 for a file small enough for plain Git, and may mask those of a gated model.
        listed = {name: self.listing[name] for name in names}
        return {
            name: WeightFile(sha256, size) if _is_hash(sha256) else self.download([name]).hashes([name])[name]
            for name, (size, sha256) in listed.items()
        }

    def download(self, names: Iterable[str]) -> Folder:
        """Brings these files into the snapshot, unless they are there."""
        with _reaching(self.hub_id, self.commit):
            if missing := [name for name in names if not (self.snapshot / name).exists()]:
                _require_answer(self.hub_id, self.commit)
            for name in missing:
                hf_hub_download(self.hub_id, name, revision=self.commit)
        return Folder(self.snapshot)


def open_repository(hub_id: str, revision: str | None, settings: str = "config.json") -> Repository:
    """Pins a branch or tag to its commit. Without the hub, what earlier downloads left in its cache will do.

    `settings` is a file that it must have.
    """
    with _reaching(hub_id, revision, settings):
        if not isinstance(try_to_load_from_cache(hub_id, settings, revision=revision), str):
            _require_answer(hub_id, revision)
        snapshot = Path(hf_hub_download(hub_id, settings, revision=revision)).parent
    commit = snapshot.name
    key = ("listing", hub_id, commit)
    if (listing := recall(*key)) is None or _is_masked(listing):
        try:
            with _reaching(hub_id, commit):
                _require_answer(hub_id, commit)
                entries = list(HfApi().list_repo_tree(hub_id, revision=commit))
        except UnavailableError:
            if not any(snapshot.glob("*.safetensors")):
                raise
            listing = {path.name: (path.stat().st_size, None) for path in snapshot.iterdir() if path.is_file()}
        else:
            files = (entry for entry in entries if isinstance(entry, RepoFile))
            listing = {file.path: (file.size, file.lfs.sha256 if file.lfs else None) for file in files}
            if not _is_masked(listing):
                remember(listing, *key)
    return Repository(hub_id, commit, snapshot, {name: (size, sha256) for name, (size, sha256) in listing.items()})


def _is_hash(listed: object) -> TypeGuard[str]:
    return isinstance(listed, str) and re.fullmatch("[0-9a-f]{64}", listed) is not None


def _is_masked(listing: Mapping[str, tuple[int, str | None]]) -> bool:
    """Such a listing depends on who asked, so the next caller must ask again."""
    return any(sha256 is not None and not _is_hash(sha256) for _, sha256 in listing.values())


def _require_answer(hub_id: str, revision: str | None) -> None:
    """Raises after two tries where there is no hub: the client would go on for 23 s, or minutes behind a firewall.

    Any answer will do. The client explains a refusal, and waits out a hub that is busy.
    """
    url = hf_hub_url(hub_id, "config.json", revision=revision)
    for failures in (Exception, errors.HfHubHTTPError):  # One lost connection is forgiven.
        with suppress(failures):
            get_hf_file_metadata(url)
            return


@contextmanager
def _reaching(hub_id: str, revision: str | None, settings: str = "config.json") -> Iterator[None]:
    """Turns the hub client's failures into ours."""
    try:
        yield
    except errors.GatedRepoError:
        raise UnavailableError(
            f"{hub_id} is gated. Accept its terms on the model hub and log in with `hf auth login` or HF_TOKEN, "
            "or use a local folder."
        ) from None
    except errors.RepositoryNotFoundError:
        raise UnavailableError(
            f"{hub_id} is not a folder here, and the model hub shows no such model. Check the name; "
            "for a private model, log in with `hf auth login` or HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{hub_id} has no revision '{revision}'. Give a branch, tag or commit that it has.") from None
    except errors.RemoteEntryNotFoundError:
        advice = "Name a model saved by transformers, or for model.adapter an adapter saved by peft."
        raise InputError(f"{hub_id} has no {settings}. {advice}") from None
    except (errors.HFValidationError, errors.SafetensorsParsingError) as error:
        raise InputError(f"Cannot use {hub_id} from the model hub: {error}") from None
    except Exception as error:  # The client's HTTP library, and so its errors' classes, differ from version to version.
        reason = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
        raise UnavailableError(
            f"Cannot fetch {hub_id} from the model hub ({reason}). "
            "Check the name, the network and HF_HUB_OFFLINE, or use a local folder."
        ) from None
