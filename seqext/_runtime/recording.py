"""Whether this thread is recording a step, in which seqext's modules run as plain torch."""

import threading


class _RecordingState(threading.local):
    is_active = False


recording_state = _RecordingState()
