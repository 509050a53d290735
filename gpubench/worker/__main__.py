"""The worker process: reads pickled requests on stdin and answers on stdout, until either closes."""

import faulthandler
import gc
import os
import pickle
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpubench.errors import GpubenchError, RunWarning
from gpubench.lifetime import exit_with_parent


def _forward_warnings(say: Callable[[str], None]) -> None:
    """gpubench's own go to the user. A library's stay in the worker's log."""
    show = warnings.showwarning

    def forward(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, RunWarning):
            say(str(message))
        else:
            show(message, category, *place, **more)

    warnings.simplefilter("always", RunWarning)
    warnings.showwarning = forward


def main() -> None:
    exit_with_parent(from_main_thread=True)
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # A kernel or library that prints, or reads, must not touch the conversation.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    faulthandler.enable()
    with suppress(OSError):  # when memory runs out, Linux should kill this process rather than its supervisor
        Path("/proc/self/oom_score_adj").write_text("500")

    from gpubench.plugin.loading import explained
    from gpubench.worker.replies import Answered, Message, Raised, Refused, Warned
    from gpubench.worker.service import Service

    speaking = threading.Lock()

    def send(message: Message) -> None:
        with speaking:
            replies.write(pickle.dumps(message))
            replies.flush()

    _forward_warnings(lambda text: send(Warned(text)))
    service = Service(send)
    while requests.peek(1):
        try:
            send(Answered(service.answer(pickle.load(requests))))
        except GpubenchError as error:
            send(Refused(error))
        except Exception as error:
            traceback.print_exc()
            send(Raised(explained(error)))
    gc.freeze()  # or Python would spend half a second on collecting the libraries' objects as it exits


if __name__ == "__main__":
    main()
