"""Lays the files that save hooks wrote out in a scratch folder, for the load hooks."""

from __future__ import annotations

from pathlib import Path

from asyncckpt.errors import CheckpointError, StorageError
from asyncckpt.format.manifest import Attachment
from asyncckpt.format.names import attachment_path
from asyncckpt.format.parts import whole_path
from asyncckpt.load.reader import Reader
from asyncckpt.storage import in_parallel


def fetch_attachments(reader: Reader, rank: int, scratch: str) -> None:
    """All ranks' files, as in the one folder of ``save_state``.

    Of several with one name, a rank gets its own, or else the lowest rank's.
    """
    written: dict[str, dict[int, dict[str, Attachment]]] = {}
    for file in reader.manifest.attachments or ():
        found = attachment_path(file.name)
        assert found is not None  # the manifest was checked
        writer, path = found
        written.setdefault(whole_path(path), {}).setdefault(writer, {})[path] = file
    chosen = {}
    for path, by_writer in written.items():
        parts = by_writer.get(rank) or by_writer[min(by_writer)]
        chosen[path] = [parts[name] for name in sorted(parts)]
    reader.check_sizes([file for files in chosen.values() for file in files])

    def fetch(path: str) -> None:
        target = Path(scratch, path)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("xb") as out:
                for file in chosen[path]:
                    for start, stop in reader.requests(0, file.size):
                        data = memoryview(bytearray(stop - start))
                        reader.read_blocks(file, start, data)
                        out.write(data)
        except CheckpointError:
            raise
        except OSError as error:
            raise StorageError(
                f"Cannot write {target} for the load hooks: {error.strerror}. Set "
                "TMPDIR to a folder with room for it."
            ) from error

    in_parallel(fetch, chosen, reader.storage.concurrency)
