"""Runs work outside the caller's autocast, grad mode, transforms, hooks and dispatch modes."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def run_in_new_thread[*Arguments, Result](
    function: Callable[[*Arguments], Result], *args: *Arguments
) -> Result:
    """An executor would reject the work once the main thread has ended."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(function(*args))
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return outcome.result()
