"""The child process: `python worker.py SCRIPT PACKAGE` calls one function of SCRIPT for the parent, and exits.

A message is a name and NumPy arrays, sent over a pipe as a length-prefixed npz archive, without pickles. After the
child has written `HANDSHAKE`, the parent sends a function's name and its keyword arguments. The child then sends any
number of callback requests, each of which the parent answers, and last a message named `RESULT`.
"""

import importlib.metadata
import io
import os
import queue
import runpy
import sys
import threading
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

Arrays = dict[str, Any]
"""NumPy arrays by name. One with no axes arrives as a Python number or string."""

HANDSHAKE = b"sbicompare worker ready\n"
RESULT = "result"
_NAME_KEY = "__name__"
_LENGTH_BYTES = 8


def write_message(stream: IO[bytes], name: str, arrays: Mapping[str, Any]) -> None:
    """Send `name` and `arrays`, whose values are arrays, numbers or strings."""
    archive = io.BytesIO()
    np.savez(archive, allow_pickle=False, **{_NAME_KEY: name, **arrays})
    stream.write(archive.tell().to_bytes(_LENGTH_BYTES))
    stream.write(archive.getbuffer())
    stream.flush()


def read_message(stream: IO[bytes]) -> tuple[str, Arrays]:
    """Return the next message's name and arrays. Raise EOFError if the stream ends before the message does."""
    length = int.from_bytes(stream.read(_LENGTH_BYTES))
    content = stream.read(length)
    if not length or len(content) < length:
        raise EOFError
    archive = np.load(io.BytesIO(content), allow_pickle=False)
    arrays = {key: array if array.ndim else array.item() for key, array in archive.items()}
    return arrays.pop(_NAME_KEY), arrays


def _read_until_parent_exits(stream: IO[bytes], messages: queue.SimpleQueue[tuple[str, Arrays]]) -> None:
    """The pipe closes however the parent ends, so this also stops a child that is in the middle of training."""
    try:
        while True:
            messages.put(read_message(stream))
    except EOFError:
        pass
    except Exception:
        sys.excepthook(*sys.exc_info())
    os._exit(1)


def serve_request(script_path: str, package: str) -> None:
    """Run `function(callback, **arrays)` from the script, where `callback(name, **arrays)` calls the parent.

    The result that the parent receives also holds `version`, the installed version of `package`.
    """
    # The protocol gets private descriptors, so that whatever the package prints goes to standard error.
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    messages: queue.SimpleQueue[tuple[str, Arrays]] = queue.SimpleQueue()
    threading.Thread(target=_read_until_parent_exits, args=(incoming, messages), daemon=True).start()
    outgoing.write(HANDSHAKE)
    outgoing.flush()

    def call_parent(name: str, /, **arrays: Any) -> Arrays:
        write_message(outgoing, name, arrays)
        return messages.get()[1]

    function_name, arguments = messages.get()
    result = runpy.run_path(script_path)[function_name](call_parent, **arguments)
    write_message(outgoing, RESULT, {**result, "version": importlib.metadata.version(package)})


if __name__ == "__main__":
    serve_request(*sys.argv[1:])
