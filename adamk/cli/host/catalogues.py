"""The catalogues of `adamk serve`: those in the artifact and those of --choice-list, at the start and on SIGHUP."""

import multiprocessing
import os
import signal
import threading
from argparse import Namespace
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

from adamk.artifact.artifact import Artifact
from adamk.artifact.manifest import catalogue_path
from adamk.catalogue.build import stored_catalogue
from adamk.catalogue.catalogue import Catalogue
from adamk.catalogue.encoder import ItemEncoder
from adamk.catalogue.files import CatalogueFile
from adamk.cli.options import open_named
from adamk.errors import AdamkError, InputError, UnavailableError
from adamk.runtime.http.problems import logger

_NICENESS = 5


class CatalogueLoader:
    """Make it before the model loads, so that a mistyped name fails at once and an early SIGHUP kills nothing."""

    def __init__(self, artifact: Artifact, args: Namespace) -> None:
        self._artifact, self._args = artifact, args
        self._files: dict[str, Path] = {}
        for name, file in args.choice_list:
            if name in self._files:
                raise InputError(f"--choice-list names {name} twice. Give each list its own name.")
            self._files[name] = file
        if both := sorted(self._files.keys() & artifact.catalogues.keys()):
            raise InputError(f"--choice-list names {both[0]}, which the artifact has too. Give the file another name.")
        self._unbuilt = {name: CatalogueFile.read(file) for name, file in self._files.items()}
        self._asked: SimpleQueue[None] = SimpleQueue()
        self._encoder_settings = ""

    def __bool__(self) -> bool:
        return bool(self._files or self._artifact.catalogues)

    def load(self, encoder: ItemEncoder) -> dict[str, Catalogue]:
        catalogues = _of_artifact(self._artifact)
        if self._files:
            from adamk.cli.terminal.progress import ProgressDisplay

            self._encoder_settings = encoder.settings
            with ProgressDisplay() as progress:
                for name in self._files:
                    progress.begin("catalogue")
                    data = stored_catalogue(self._unbuilt.pop(name), encoder, progress.advance)
                    catalogues[name] = Catalogue.from_bytes(data)
                    progress.end(f"{name}: {catalogues[name].summary()}")
        return catalogues

    def ask(self) -> None:
        """For a reload. A signal handler may call it."""
        self._asked.put(None)

    def follow(self, offer: Callable[[Mapping[str, Catalogue]], None]) -> None:
        """From now on, reloads whenever it has been asked to."""
        threading.Thread(target=self._follow, args=(offer,), name="adamk-catalogues", daemon=True).start()

    def _follow(self, offer: Callable[[Mapping[str, Catalogue]], None]) -> None:
        while True:
            self._asked.get()
            try:
                catalogues = _of_artifact(self._newest()) if self._artifact.catalogues else {}
                catalogues |= {name: Catalogue.from_bytes(self._build(file)) for name, file in self._files.items()}
            except Exception as error:
                logger.error("The catalogues stay as they were. %s", error, exc_info=not isinstance(error, AdamkError))
                continue
            offer(catalogues)
            for name, catalogue in catalogues.items():
                logger.info("The catalogue %s now has %s (%s).", name, catalogue.summary(), catalogue.digest)

    def _newest(self) -> Artifact:
        """What the command line's ARTIFACT names now, checked as at the start."""
        old, new = self._artifact, open_named(self._args.artifact, self._args)
        before, now = ((it.model_config, it.weight_files, it.text_files, it.adapter_files) for it in (old, new))
        if now != before:
            raise InputError(f"{new.digest} is for other weights or another tokenizer. Restart the server to take it.")
        if (new.max_context, new.catalogues.keys()) != (old.max_context, old.catalogues.keys()):
            raise InputError(f"{new.digest} names other catalogues, or has another context. Restart the server.")
        return new

    def _build(self, file: Path) -> bytes:
        """In another process: seconds of Python here would slow every request down."""
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_build_for, args=(theirs, file), daemon=True)
        with theirs:
            process.start()
        try:
            with ours:
                ours.send(self._encoder_settings)
                if error := ours.recv():
                    raise error
                return ours.recv_bytes()
        except (EOFError, OSError):
            raise UnavailableError(f"The process that builds {file} was stopped, or ran out of memory.") from None
        finally:
            process.join()


def _build_for(server: Connection, file: Path) -> None:
    for number in (signal.SIGINT, signal.SIGHUP):  # These are meant for the server, even if sent to its whole group.
        signal.signal(number, signal.SIG_IGN)
    os.nice(_NICENESS)
    encoder = ItemEncoder.of_settings(server.recv())
    try:
        data = stored_catalogue(CatalogueFile.read(file), encoder)
    except InputError as error:
        server.send(error)
    else:
        server.send(None)
        server.send_bytes(data)


def _of_artifact(artifact: Artifact) -> dict[str, Catalogue]:
    return {name: Catalogue.from_bytes(artifact.read(catalogue_path(name))) for name in artifact.catalogues}
